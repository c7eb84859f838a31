//! Keys in OpenSSH's formats.

use std::io;

use ssh_key::private::{EcdsaKeypair, KeypairData};
use ssh_key::public::{EcdsaPublicKey, Ed25519PublicKey, KeyData, RsaPublicKey};
use ssh_key::{Algorithm, Mpint};

use super::{DAMAGED, der, pem_blocks};
use crate::Error;
use crate::sys::crt_exponent;
use crate::wire::{KeyKind, PublicKey};

/// The private key in DER, and the public half that the file gives, if `file` is from `ssh-keygen`.
pub(super) fn read(
    file: &[u8],
    ask: &dyn Fn() -> io::Result<String>,
) -> Result<Option<(Vec<u8>, KeyData)>, Error> {
    let Some(block) = pem_blocks(file, "OPENSSH PRIVATE KEY").next() else {
        return Ok(None);
    };
    let key = block.and_then(|bytes| ssh_key::PrivateKey::from_bytes(&bytes).ok());
    let mut key = key.ok_or(Error::NotAKey(DAMAGED))?;
    let algorithm = key.algorithm();
    let unsupported = || Error::Unsupported(format!("an {algorithm} key"));
    if !matches!(
        algorithm,
        Algorithm::Rsa { .. } | Algorithm::Ecdsa { .. } | Algorithm::Ed25519
    ) {
        return Err(unsupported());
    }
    if key.is_encrypted() {
        if key.cipher().as_str() == "3des-cbc" {
            return Err(Error::NotAKey(
                "encrypted with 3DES. Convert a copy: ssh-keygen -p -Z aes256-ctr -f COPY",
            ));
        }
        let passphrase = ask().map_err(Error::NoPassphrase)?;
        key = key
            .decrypt(passphrase)
            .map_err(|_| Error::WrongPassphrase)?;
    }
    let der = match key.key_data() {
        KeypairData::Ed25519(pair) => der::ed25519(pair.private.as_ref()),
        KeypairData::Ecdsa(EcdsaKeypair::NistP256 { private, .. }) => {
            der::ec(der::P256, private.as_slice())
        }
        KeypairData::Ecdsa(EcdsaKeypair::NistP384 { private, .. }) => {
            der::ec(der::P384, private.as_slice())
        }
        KeypairData::Rsa(pair) => {
            let (public, private) = (pair.public(), pair.private());
            let [n, e, d, p, q, inverse] = [
                public.n(),
                public.e(),
                private.d(),
                private.p(),
                private.q(),
                private.iqmp(),
            ]
            .map(Mpint::as_bytes);
            let exponent = |prime| crt_exponent(d, prime).ok_or(Error::Damaged);
            der::rsa([n, e, d, p, q, &exponent(p)?, &exponent(q)?, inverse])
        }
        _ => return Err(unsupported()),
    };
    let public = key.public_key().key_data().clone();
    Ok(Some((der.map_err(|_| Error::Damaged)?, public)))
}

/// `key` as SSH has it.
pub(crate) fn public(key: &PublicKey) -> Option<KeyData> {
    let number = |bytes| Mpint::from_bytes(bytes).ok();
    Some(match key.kind() {
        KeyKind::Rsa => RsaPublicKey::new(number(&key.exponent)?, number(&key.value)?)
            .ok()?
            .into(),
        KeyKind::P256 | KeyKind::P384 => EcdsaPublicKey::from_sec1_bytes(&key.value).ok()?.into(),
        KeyKind::Ed25519 => Ed25519PublicKey(key.value[..].try_into().ok()?).into(),
    })
}
