//! Writes files whole or not at all, the PKCS#11 module among them.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

use crate::Error;

/// The PKCS#11 module: a shared library.
pub const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcryptvmm_pkcs11.so"));

/// Writes [`MODULE`] to `path`, where it may replace only an earlier one. It does so by a rename,
/// since programs may have that one mapped.
pub fn install_module(path: &Path) -> Result<(), Error> {
    let is_ours = |old: Vec<u8>| memchr::memmem::find(&old, b"cryptvmm-pkcs11: ").is_some();
    if path.exists() && !(path.is_file() && std::fs::read(path).is_ok_and(is_ours)) {
        return Err(Error::NotOurModule);
    }
    let file = temporary_beside(path, MODULE)?;
    let for_all = PermissionsExt::from_mode(0o644);
    file.as_file().set_permissions(for_all)?;
    file.persist(path).map_err(io::Error::from)?;
    Ok(())
}

/// A file of mode 0600 in the folder of `path`, with `contents` on the disk.
pub(crate) fn temporary_beside(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    // So that the error for a missing folder does not name the temporary file.
    folder.metadata()?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}
