//! How keys and certificates look in PKCS#11.

use std::sync::Arc;

use cryptoki_sys::*;

use crate::wire::{Certificate, Entry, KeyKind};
use crate::{Outcome, mechanisms};

/// A key's private half, its public half, or one of its certificates.
pub struct Object {
    pub entry: Arc<Entry>,
    pub part: Part,
    /// The signer no longer has it. Its handle is kept, in case it comes back.
    pub is_gone: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    PrivateKey,
    PublicKey,
    /// By its place in the chain. The key's own is the first.
    Certificate(usize),
}

impl Object {
    pub fn all_of(entry: Entry) -> impl Iterator<Item = Self> {
        let certificates = (0..entry.certificates.len()).map(Part::Certificate);
        let parts = [Part::PrivateKey, Part::PublicKey].into_iter();
        let entry = Arc::new(entry);
        parts.chain(certificates).map(move |part| Self {
            entry: Arc::clone(&entry),
            part,
            is_gone: false,
        })
    }

    /// Whether a handle of the one should go on to mean the other.
    pub fn is_same(&self, other: &Self) -> bool {
        self.entry.key.id == other.entry.key.id
            && self.part == other.part
            && self.certificate() == other.certificate()
    }

    /// A retired key and its own certificate are found only by their ID, so a label finds one key.
    pub fn matches(&self, template: &[(CK_ATTRIBUTE_TYPE, Vec<u8>)]) -> bool {
        let has = |(kind, value): &(_, _)| self.attribute(*kind).as_ref() == Ok(value);
        let is_issuers = matches!(self.part, Part::Certificate(1..));
        let needed = if is_issuers { CKA_SUBJECT } else { CKA_ID };
        let is_hidden = self.entry.is_retired && template.iter().all(|&(kind, _)| kind != needed);
        !self.is_gone && !is_hidden && template.iter().all(has)
    }

    pub fn attribute(&self, kind: CK_ATTRIBUTE_TYPE) -> Outcome<Vec<u8>> {
        let key = &self.entry.key;
        Ok(match (kind, self.part) {
            (CKA_CLASS, Part::PrivateKey) => number(CKO_PRIVATE_KEY),
            (CKA_CLASS, Part::PublicKey) => number(CKO_PUBLIC_KEY),
            (CKA_CLASS, Part::Certificate(_)) => number(CKO_CERTIFICATE),
            (CKA_LABEL, Part::Certificate(place @ 1..)) => {
                format!("{} issuer {place}", key.label).into()
            }
            (CKA_LABEL, _) => key.label.clone().into(),
            (CKA_ID, Part::Certificate(1..)) | (CKA_START_DATE | CKA_END_DATE, _) => Vec::new(),
            (CKA_ID, _) => key.id.clone(),
            (CKA_TOKEN, _) => vec![CK_TRUE],
            (CKA_PRIVATE | CKA_MODIFIABLE | CKA_COPYABLE | CKA_DESTROYABLE, _) => vec![CK_FALSE],
            (_, Part::Certificate(place)) => self.of_certificate(place, kind)?,
            _ => self.of_key(kind)?,
        })
    }

    fn certificate(&self) -> Option<&Certificate> {
        match self.part {
            Part::Certificate(place) => self.entry.certificates.get(place),
            _ => None,
        }
    }

    fn of_certificate(&self, place: usize, kind: CK_ATTRIBUTE_TYPE) -> Outcome<Vec<u8>> {
        let certificate = &self.entry.certificates[place];
        Ok(match kind {
            CKA_CERTIFICATE_TYPE => number(CKC_X_509),
            CKA_CERTIFICATE_CATEGORY if place == 0 => number(CK_CERTIFICATE_CATEGORY_TOKEN_USER),
            CKA_CERTIFICATE_CATEGORY => number(CK_CERTIFICATE_CATEGORY_AUTHORITY),
            CKA_JAVA_MIDP_SECURITY_DOMAIN => number(CK_SECURITY_DOMAIN_UNSPECIFIED),
            CKA_TRUSTED => vec![CK_FALSE],
            CKA_VALUE => certificate.der.clone(),
            CKA_SUBJECT => certificate.subject.clone(),
            CKA_ISSUER => certificate.issuer.clone(),
            CKA_SERIAL_NUMBER => certificate.serial.clone(),
            CKA_PUBLIC_KEY_INFO if place == 0 => self.entry.key_info.clone(),
            CKA_PUBLIC_KEY_INFO
            | CKA_URL
            | CKA_HASH_OF_SUBJECT_PUBLIC_KEY
            | CKA_HASH_OF_ISSUER_PUBLIC_KEY => Vec::new(),
            _ => return Err(CKR_ATTRIBUTE_TYPE_INVALID),
        })
    }

    fn of_key(&self, kind: CK_ATTRIBUTE_TYPE) -> Outcome<Vec<u8>> {
        use KeyKind::{Ed25519, P256, P384, Rsa};
        use Part::{PrivateKey, PublicKey};
        let (entry, key) = (&*self.entry, &self.entry.key);
        Ok(match (kind, key.kind(), self.part) {
            (CKA_KEY_TYPE, Rsa, _) => number(CKK_RSA),
            (CKA_KEY_TYPE, P256 | P384, _) => number(CKK_EC),
            (CKA_KEY_TYPE, Ed25519, _) => number(CKK_EC_EDWARDS),
            (CKA_KEY_GEN_MECHANISM, ..) => number(CK_UNAVAILABLE_INFORMATION),
            (CKA_ALLOWED_MECHANISMS, ..) => mechanisms::of(entry).flat_map(number).collect(),
            (CKA_PUBLIC_KEY_INFO, ..) => entry.key_info.clone(),
            (CKA_SUBJECT, ..) => entry
                .certificates
                .first()
                .map_or(Vec::new(), |own| own.subject.clone()),
            (CKA_SENSITIVE | CKA_SIGN, _, PrivateKey) => vec![CK_TRUE],
            (CKA_DERIVE | CKA_LOCAL, ..)
            | (
                CKA_VERIFY | CKA_VERIFY_RECOVER | CKA_ENCRYPT | CKA_WRAP | CKA_TRUSTED,
                _,
                PublicKey,
            )
            | (
                CKA_DECRYPT | CKA_UNWRAP | CKA_SIGN_RECOVER | CKA_WRAP_WITH_TRUSTED,
                _,
                PrivateKey,
            )
            | (CKA_EXTRACTABLE | CKA_NEVER_EXTRACTABLE, _, PrivateKey)
            | (CKA_ALWAYS_SENSITIVE | CKA_ALWAYS_AUTHENTICATE, _, PrivateKey) => vec![CK_FALSE],
            (CKA_MODULUS, Rsa, _) => key.value.clone(),
            (CKA_MODULUS_BITS, Rsa, _) => number(8 * key.value.len() as CK_ULONG),
            (CKA_PUBLIC_EXPONENT, Rsa, _) => key.exponent.clone(),
            // In DER: the object identifier of a NIST curve, and the name of the other.
            (CKA_EC_PARAMS, P256, _) => b"\x06\x08\x2A\x86\x48\xCE\x3D\x03\x01\x07".into(),
            (CKA_EC_PARAMS, P384, _) => b"\x06\x05\x2B\x81\x04\x00\x22".into(),
            (CKA_EC_PARAMS, Ed25519, _) => b"\x13\x0Cedwards25519".into(),
            // An octet string, whose length takes one byte.
            (CKA_EC_POINT, P256 | P384 | Ed25519, _) => {
                [&[4, key.value.len().to_le_bytes()[0]], &key.value[..]].concat()
            }
            (CKA_PRIVATE_EXPONENT..=CKA_COEFFICIENT, Rsa, PrivateKey)
            | (CKA_VALUE, P256 | P384 | Ed25519, PrivateKey) => {
                return Err(CKR_ATTRIBUTE_SENSITIVE);
            }
            _ => return Err(CKR_ATTRIBUTE_TYPE_INVALID),
        })
    }
}

fn number(value: CK_ULONG) -> Vec<u8> {
    value.to_ne_bytes().into()
}
