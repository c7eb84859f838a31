//! The ways of signing, and one signature in the making.

use std::sync::Arc;

use cryptoki_sys::*;

use crate::sys::pointers::Parameter;
use crate::wire::{self, DigestRequest, Entry, Hash, KeyKind, Refusal, Request, Scheme};
use crate::{Outcome, client};

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Pkcs1,
    Pss,
    Ecdsa,
    Eddsa,
}

/// Each mechanism, and what it hashes its data with. Raw RSA is left out: it would also decrypt.
const ALL: [(CK_MECHANISM_TYPE, Family, Option<Hash>); 13] = [
    (CKM_RSA_PKCS, Family::Pkcs1, None),
    (CKM_SHA256_RSA_PKCS, Family::Pkcs1, Some(Hash::Sha256)),
    (CKM_SHA384_RSA_PKCS, Family::Pkcs1, Some(Hash::Sha384)),
    (CKM_SHA512_RSA_PKCS, Family::Pkcs1, Some(Hash::Sha512)),
    (CKM_RSA_PKCS_PSS, Family::Pss, None),
    (CKM_SHA256_RSA_PKCS_PSS, Family::Pss, Some(Hash::Sha256)),
    (CKM_SHA384_RSA_PKCS_PSS, Family::Pss, Some(Hash::Sha384)),
    (CKM_SHA512_RSA_PKCS_PSS, Family::Pss, Some(Hash::Sha512)),
    (CKM_ECDSA, Family::Ecdsa, None),
    (CKM_ECDSA_SHA256, Family::Ecdsa, Some(Hash::Sha256)),
    (CKM_ECDSA_SHA384, Family::Ecdsa, Some(Hash::Sha384)),
    (CKM_ECDSA_SHA512, Family::Ecdsa, Some(Hash::Sha512)),
    (CKM_EDDSA, Family::Eddsa, None),
];

pub fn all() -> impl Iterator<Item = CK_MECHANISM_TYPE> {
    ALL.into_iter().map(|(number, ..)| number)
}

/// Those that a key signs with.
pub fn of(entry: &Entry) -> impl Iterator<Item = CK_MECHANISM_TYPE> {
    all().filter(|&number| find(number).is_ok_and(|(family, _)| family.check(entry).is_ok()))
}

pub fn info(number: CK_MECHANISM_TYPE) -> Outcome<CK_MECHANISM_INFO> {
    let (least, most, flags) = match find(number)?.0 {
        Family::Pkcs1 | Family::Pss => (2048, 4096, 0),
        Family::Ecdsa => (256, 384, CKF_EC_F_P | CKF_EC_OID | CKF_EC_UNCOMPRESS),
        Family::Eddsa => (255, 255, CKF_EC_F_P | CKF_EC_CURVENAME),
    };
    Ok(CK_MECHANISM_INFO {
        ulMinKeySize: least,
        ulMaxKeySize: most,
        flags: flags | CKF_HW | CKF_SIGN,
    })
}

fn find(number: CK_MECHANISM_TYPE) -> Outcome<(Family, Option<Hash>)> {
    let found = ALL.into_iter().find(|mechanism| mechanism.0 == number);
    let (_, family, hash) = found.ok_or(CKR_MECHANISM_INVALID)?;
    Ok((family, hash))
}

impl Family {
    fn check(self, entry: &Entry) -> Outcome {
        match (self, entry.key.kind()) {
            (Self::Pkcs1, KeyKind::Rsa) if entry.is_pss_only => Err(CKR_MECHANISM_INVALID),
            (Self::Pkcs1 | Self::Pss, KeyKind::Rsa)
            | (Self::Ecdsa, KeyKind::P256 | KeyKind::P384)
            | (Self::Eddsa, KeyKind::Ed25519) => Ok(()),
            _ => Err(CKR_KEY_TYPE_INCONSISTENT),
        }
    }
}

pub struct Signing {
    entry: Arc<Entry>,
    /// Ed25519 has none.
    scheme: Option<Scheme>,
    hash_first: Option<Hash>,
    data: Vec<u8>,
    /// Whether `C_SignUpdate` has been called.
    pub is_in_parts: bool,
}

impl Signing {
    pub fn new(
        entry: Arc<Entry>,
        number: CK_MECHANISM_TYPE,
        parameter: &Parameter,
    ) -> Outcome<Self> {
        let (family, hash_first) = find(number)?;
        family.check(&entry)?;
        let scheme = match (family, parameter) {
            (Family::Pkcs1, _) => Some(Scheme::Pkcs1),
            (Family::Ecdsa, _) => Some(Scheme::Ecdsa),
            (Family::Pss, Parameter::Pss(given)) => {
                Some(pss(given, hash_first).ok_or(CKR_MECHANISM_PARAM_INVALID)?)
            }
            (Family::Eddsa, Parameter::None) => None,
            // Some clients spell plain Ed25519 so.
            (Family::Eddsa, Parameter::Eddsa(given))
                if given.phFlag == CK_FALSE && given.ulContextDataLen == 0 =>
            {
                None
            }
            _ => return Err(CKR_MECHANISM_PARAM_INVALID),
        };
        Ok(Self {
            entry,
            scheme,
            hash_first,
            data: Vec::new(),
            is_in_parts: false,
        })
    }

    pub fn signature_len(&self) -> usize {
        self.entry.key.signature_len()
    }

    pub fn add(mut self, data: &[u8]) -> Outcome<Self> {
        if self.data.len() + data.len() > wire::LONGEST_DATA {
            client::report(
                "the signer hashes at most 1 MiB: hash the data first, and sign the digest",
            );
            return Err(CKR_DATA_LEN_RANGE);
        }
        self.data.extend(data);
        self.is_in_parts = true;
        Ok(self)
    }

    pub fn finish(self) -> Outcome<Vec<u8>> {
        let (id, data, hash_first) = (&self.entry.key.id, &self.data, self.hash_first);
        let request = match self.scheme {
            Some(scheme) => Request::Digest(DigestRequest {
                id,
                scheme,
                hash_first,
                data,
            }),
            None => Request::Ed25519 { id, message: data },
        };
        let (kind, body) = request.encode();
        match client::ask(kind, &body).ok_or(CKR_DEVICE_ERROR)? {
            (0, signature) if signature.len() == self.signature_len() => Ok(signature),
            (code, _) if code == Refusal::Length as u8 => Err(CKR_DATA_LEN_RANGE),
            (code, _) if code == Refusal::NoSuchKey as u8 => Err(CKR_KEY_HANDLE_INVALID),
            (code, _) if code == Refusal::Locked as u8 => {
                client::report("the signer is locked");
                Err(CKR_DEVICE_ERROR)
            }
            (code, _) if code == Refusal::WrongKind as u8 => {
                client::report("this RSA-PSS key is limited to other hashes, or to a longer salt");
                Err(CKR_FUNCTION_FAILED)
            }
            _ => Err(CKR_FUNCTION_FAILED),
        }
    }
}

/// A mechanism that hashes must be told that same hash.
fn pss(given: &CK_RSA_PKCS_PSS_PARAMS, hash_first: Option<Hash>) -> Option<Scheme> {
    let hash = match given.hashAlg {
        CKM_SHA256 => Hash::Sha256,
        CKM_SHA384 => Hash::Sha384,
        CKM_SHA512 => Hash::Sha512,
        _ => return None,
    };
    let mask = match given.mgf {
        CKG_MGF1_SHA256 => Hash::Sha256,
        CKG_MGF1_SHA384 => Hash::Sha384,
        CKG_MGF1_SHA512 => Hash::Sha512,
        _ => return None,
    };
    let salt = given.sLen.try_into().ok()?;
    let agrees = hash_first.is_none_or(|first| first == hash);
    agrees.then_some(Scheme::Pss { hash, mask, salt })
}
