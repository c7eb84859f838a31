//! Files that hold an age identity or a passphrase. The path `-` is stdin.

use std::io;
use std::path::{Path, PathBuf};

use memory_backend::Secret;
use zeroize::Zeroizing;

use crate::input::read_secret;
use crate::wrap::{Identity, WrapError};

/// Why an identity file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    /// The path is a secret key, which no message may quote.
    #[error("--identity takes a file, or - for stdin, and not the key itself")]
    KeyAsPath,
    /// The file cannot be read.
    #[error("identity {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    /// It is no identity, or not the right one.
    #[error("identity {}: {}", .0.display(), .1)]
    Unusable(PathBuf, WrapError),
}

/// An age identity file. It is read for each use and kept nowhere, since it opens every lock.
#[derive(Clone, Debug)]
pub struct IdentityFile(PathBuf);

impl IdentityFile {
    /// The file at `path`, which is not opened yet.
    pub fn new(path: PathBuf) -> Result<Self, IdentityError> {
        let text = path.to_string_lossy().to_ascii_uppercase();
        if text.contains("AGE-SECRET-KEY-") || text.starts_with("AGE-PLUGIN-") && !path.exists() {
            return Err(IdentityError::KeyAsPath);
        }
        Ok(Self(path))
    }

    /// Reads it, and calls `passphrase` if it has one. Call this on scrubbed stack.
    pub fn open(
        &self,
        passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Identity, IdentityError> {
        let file = read_secret(&self.0).map_err(|e| IdentityError::Read(self.0.clone(), e))?;
        Identity::parse(&Zeroizing::new(file), passphrase)
            .map_err(|e| IdentityError::Unusable(self.0.clone(), e))
    }

    /// Opens it likewise, for the key of one lock or snapshot.
    pub fn unwrap(
        &self,
        wrapped_key: &str,
        passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Secret, IdentityError> {
        let key = self.open(passphrase)?.unwrap(wrapped_key);
        key.map_err(|error| IdentityError::Unusable(self.0.clone(), error))
    }
}

/// All of a file that holds a secret. An error names it.
pub fn read_key_file(path: &Path) -> io::Result<Vec<u8>> {
    read_secret(path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
}

/// The first line of a file, without any byte order mark.
pub fn read_passphrase(path: &Path) -> io::Result<String> {
    let not_text = |_| io::Error::other(format!("{}: it is not text in UTF-8", path.display()));
    let text = String::from_utf8(read_key_file(path)?).map_err(not_text)?;
    let line = text.trim_start_matches('\u{feff}').lines().next();
    Ok(line.unwrap_or_default().into())
}
