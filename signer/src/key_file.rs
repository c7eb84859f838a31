//! Key files: armoured age files of PEM text. That has a key in PKCS#8, and then any certificates:
//! its own, and each issuer's.
//!
//! Keys pass through the ordinary heap here. Call these on scrubbed stack, in a program whose
//! allocator wipes what is freed.

use std::fs::File;
use std::io;
use std::path::Path;

use control::{Identity, Recipients, WrapError};

use crate::files::temporary_beside;
use crate::key::certificates;
use crate::{Error, PrivateKey};

/// The contents of a key file that `recipients` can open.
pub fn encrypt(key: &PrivateKey, recipients: &Recipients) -> Result<String, Error> {
    let certificates = certificates::to_pem(key.certificates());
    Ok(recipients.encrypt(&[key.to_pem()?, certificates.into()].concat())?)
}

/// Writes a key file of mode 0600, whole or not at all. It never replaces a file.
pub fn create(path: &Path, key: &PrivateKey, recipients: &Recipients) -> Result<(), Error> {
    let file = temporary_beside(path, encrypt(key, recipients)?.as_bytes())?;
    file.persist_noclobber(path).map_err(io::Error::from)?;
    // It may be the only copy of the key, so its name must outlast a crash too.
    let path = std::path::absolute(path)?;
    Ok(File::open(path.parent().unwrap_or(&path))?.sync_all()?)
}

/// Opens the contents of a key file: with what `passphrase` gives if it has one, and otherwise with
/// `identity`.
pub fn open(
    file: &[u8],
    identity: Option<&Identity>,
    passphrase: impl FnOnce() -> io::Result<String>,
) -> Result<PrivateKey, Error> {
    let pem = Identity::decrypt(identity, file, passphrase).map_err(|error| match error {
        WrapError::WrongIdentity if identity.is_none() => Error::NeedsIdentity,
        WrapError::WrongIdentity => Error::WrongIdentity,
        WrapError::Damaged => Error::NotAKeyFile,
        other => other.into(),
    })?;
    PrivateKey::parse(&pem, &|| Err(io::Error::other("import the key first")))
}

/// The label of the key in the file at `path`: that file's name, less the extension.
pub fn label(path: &Path) -> String {
    let name = path.file_stem().unwrap_or_default();
    name.to_string_lossy().into_owned()
}
