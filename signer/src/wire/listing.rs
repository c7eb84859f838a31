//! The reply to [`LIST_ALL`](super::LIST_ALL).

use super::{KeyKind, PublicKey, field, next_field};

/// A key, with all else that a client may know of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its public half.
    pub key: PublicKey,
    /// The same as a `SubjectPublicKeyInfo`, in DER.
    pub key_info: Vec<u8>,
    /// Whether its label has passed to another key. It still signs, for those who know its ID.
    pub is_retired: bool,
    /// Whether it is an RSA-PSS key, which signs in no other way.
    pub is_pss_only: bool,
    /// None, or its own and then each issuer's.
    pub certificates: Vec<Certificate>,
}

/// An X.509 certificate, and the parts of it that PKCS#11 shows. All are in DER.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub subject: Vec<u8>,
    pub issuer: Vec<u8>,
    pub serial: Vec<u8>,
    /// When it expires, in seconds since 1970.
    pub not_after: u64,
}

impl From<PublicKey> for Entry {
    fn from(key: PublicKey) -> Self {
        Self {
            key,
            key_info: Vec::new(),
            is_retired: false,
            is_pss_only: false,
            certificates: Vec::new(),
        }
    }
}

impl Entry {
    /// One field, which holds four: a byte each for the [`KeyKind`] and the two flags; the key; its
    /// `key_info`; and the certificates, of five fields each. A reader passes over any more.
    pub fn encode(&self) -> Vec<u8> {
        let kind = self.key.kind() as u8;
        let head = [kind, self.is_retired.into(), self.is_pss_only.into()];
        let certificates: Vec<_> = self.certificates.iter().map(Certificate::encode).collect();
        let (key, certificates) = (self.key.encode(), certificates.concat());
        let parts = [&head[..], &key, &self.key_info, &certificates];
        field(&parts.map(field).concat())
    }

    /// Reads the reply. It leaves out keys of a kind that it does not know.
    pub fn decode_all(mut bytes: &[u8]) -> Option<Vec<Self>> {
        let mut entries = Vec::new();
        while !bytes.is_empty() {
            let mut own = next_field(&mut bytes)?;
            let &[kind, is_retired, is_pss_only] = next_field(&mut own)?.first_chunk()?;
            if !KeyKind::ALL.iter().any(|&known| known as u8 == kind) {
                continue;
            }
            entries.push(Self {
                key: PublicKey::decode_all(next_field(&mut own)?)?.pop()?,
                key_info: next_field(&mut own)?.into(),
                is_retired: is_retired != 0,
                is_pss_only: is_pss_only != 0,
                certificates: Certificate::decode_all(next_field(&mut own)?)?,
            });
        }
        Some(entries)
    }
}

impl Certificate {
    fn encode(&self) -> Vec<u8> {
        let time = self.not_after.to_le_bytes();
        let parts = [
            &self.der,
            &self.subject,
            &self.issuer,
            &self.serial,
            &time[..],
        ];
        parts.map(field).concat()
    }

    fn decode_all(mut bytes: &[u8]) -> Option<Vec<Self>> {
        let mut certificates = Vec::new();
        while !bytes.is_empty() {
            certificates.push(Self {
                der: next_field(&mut bytes)?.into(),
                subject: next_field(&mut bytes)?.into(),
                issuer: next_field(&mut bytes)?.into(),
                serial: next_field(&mut bytes)?.into(),
                not_after: u64::from_le_bytes(next_field(&mut bytes)?.try_into().ok()?),
            });
        }
        Some(certificates)
    }
}
