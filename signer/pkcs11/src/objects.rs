//! How keys and ways of signing look in PKCS#11.

use crate::abi::*;
use crate::wire::{Hash, PublicKey, Scheme};

/// The DER of P-256's object identifier.
const P256: &[u8] = &[0x06, 0x08, 0x2A, 0x86, 0x48, 0xCE, 0x3D, 0x03, 0x01, 0x07];

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Pkcs1,
    Pss,
    Ecdsa,
}

/// Each `CKM_` number, and what it hashes its data with. Raw RSA is left out: it would also decrypt.
pub const MECHANISMS: [(Word, Family, Option<Hash>); 12] = [
    (0x1, Family::Pkcs1, None),
    (0x40, Family::Pkcs1, Some(Hash::Sha256)),
    (0x41, Family::Pkcs1, Some(Hash::Sha384)),
    (0x42, Family::Pkcs1, Some(Hash::Sha512)),
    (0xD, Family::Pss, None),
    (0x43, Family::Pss, Some(Hash::Sha256)),
    (0x44, Family::Pss, Some(Hash::Sha384)),
    (0x45, Family::Pss, Some(Hash::Sha512)),
    (0x1041, Family::Ecdsa, None),
    (0x1044, Family::Ecdsa, Some(Hash::Sha256)),
    (0x1045, Family::Ecdsa, Some(Hash::Sha384)),
    (0x1046, Family::Ecdsa, Some(Hash::Sha512)),
];

pub fn mechanism(number: Word) -> Outcome<(Family, Option<Hash>)> {
    let found = MECHANISMS.iter().find(|mechanism| mechanism.0 == number);
    (found.map(|&(_, family, hash)| (family, hash))).ok_or(CKR_MECHANISM_INVALID)
}

/// `parameters` are a `CK_RSA_PKCS_PSS_PARAMS`, if the family has any.
pub fn scheme(family: Family, parameters: &[u8]) -> Option<Scheme> {
    let named = |numbers: [Word; 3], word: &[u8; 8]| {
        let index = numbers
            .iter()
            .position(|&n| n == Word::from_ne_bytes(*word))?;
        Some([Hash::Sha256, Hash::Sha384, Hash::Sha512][index])
    };
    match (family, parameters.as_chunks()) {
        (Family::Pkcs1, _) => Some(Scheme::Pkcs1),
        (Family::Ecdsa, _) => Some(Scheme::Ecdsa),
        (Family::Pss, ([hash, mask, salt], [])) => Some(Scheme::Pss {
            hash: named([0x250, 0x260, 0x270], hash)?,
            mask: named([2, 3, 4], mask)?,
            salt: Word::from_ne_bytes(*salt).try_into().ok()?,
        }),
        (Family::Pss, _) => None,
    }
}

/// The value of the attribute with the `CKA_` number `kind`, for one half of `key`.
pub fn attribute(key: &PublicKey, is_private: bool, kind: Word) -> Outcome<Vec<u8>> {
    let (word, flag) = (|n: Word| n.to_ne_bytes().into(), |b: bool| vec![b.into()]);
    Ok(match (kind, key.is_rsa(), is_private) {
        // CLASS, KEY_TYPE, LABEL, ID
        (0x0, ..) => word(if is_private { 3 } else { 2 }),
        (0x100, is_rsa, _) => word(if is_rsa { 0 } else { 3 }),
        (0x3, ..) => key.label.clone().into(),
        (0x102, ..) => key.id.clone(),
        // TOKEN; SENSITIVE and SIGN
        (0x1, ..) | (0x103 | 0x108, _, true) => flag(true),
        // PRIVATE, DERIVE, LOCAL, MODIFIABLE; VERIFY, VERIFY_RECOVER, ENCRYPT and WRAP
        (0x2 | 0x10C | 0x163 | 0x170, ..) | (0x10A | 0x10B | 0x104 | 0x106, _, false) => {
            flag(false)
        }
        // DECRYPT, UNWRAP, SIGN_RECOVER, EXTRACTABLE, NEVER_EXTRACTABLE, ALWAYS_SENSITIVE, ALWAYS_AUTHENTICATE
        (0x105 | 0x107 | 0x109 | 0x162 | 0x164 | 0x165 | 0x202, _, true) => flag(false),
        // SUBJECT
        (0x101, ..) => Vec::new(),
        // MODULUS, MODULUS_BITS, PUBLIC_EXPONENT
        (0x120, true, _) => key.value.clone(),
        (0x121, true, _) => word(8 * key.value.len()),
        (0x122, true, _) => key.exponent.clone(),
        // EC_PARAMS, and EC_POINT as an octet string
        (0x180, false, _) => P256.into(),
        (0x181, false, _) => [&[0x04, 65], &key.value[..]].concat(),
        // The private numbers
        (0x123..=0x128, true, true) | (0x11, false, true) => return Err(CKR_ATTRIBUTE_SENSITIVE),
        _ => return Err(CKR_ATTRIBUTE_TYPE_INVALID),
    })
}
