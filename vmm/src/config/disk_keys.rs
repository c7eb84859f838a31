//! What opens a VM's encrypted disks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use control::host::{self, Keyring, KeyringError};
use control::{Identity, IdentityError, IdentityFile, read_passphrase};
use memory_backend::{Secret, scrubbed_deeply};
use parking_lot::Mutex;

/// The files with which encrypted disks are opened. `-` is stdin.
///
/// Each is read when a disk first needs it, and forgotten once the VM has been built.
#[derive(Clone, Default)]
pub struct DiskKeys {
    /// An age identity file, for disks that have a token of ours. With none, the host's keyring is asked.
    pub identity: Option<PathBuf>,
    /// Whether the keyring is asked too, for a disk that is not that identity's.
    pub or_keyring: bool,
    /// The passphrase of that file, if it has one.
    pub passphrase_file: Option<PathBuf>,
    /// Asks for that passphrase, if there is no such file.
    pub ask_for_passphrase: Option<fn() -> io::Result<String>>,
    /// A passphrase for every LUKS2 disk that the identity does not open.
    pub disk_passphrase_file: Option<PathBuf>,
    read: Arc<Mutex<Read>>,
}

#[derive(Default)]
struct Read {
    identity: Option<Identity>,
    disk_passphrase: Option<String>,
}

/// Why a wrapped key stays wrapped.
#[derive(Debug, thiserror::Error)]
pub enum UnwrapError {
    /// There is nothing to try.
    #[error("it is encrypted. Give --identity FILE.")]
    NoIdentity,
    /// There is only the host's keyring, which gives nothing.
    #[error("it is encrypted, and {0}. --identity FILE opens it without the keyring.")]
    Keyring(#[from] KeyringError),
    /// The identity cannot be read.
    #[error(transparent)]
    Identity(#[from] IdentityError),
    /// It is somebody else's.
    #[error("it is not encrypted to the identity {}", .0.display())]
    NotForIt(PathBuf),
    /// The age file is not one.
    #[error("its wrapped key is damaged")]
    Damaged,
}

impl DiskKeys {
    /// Decrypts an armoured age file that holds a key, as a token or a snapshot has.
    pub fn unwrap(&self, wrapped: &str) -> Result<Secret, UnwrapError> {
        let path = match self.identity.clone() {
            None if host::is_set_up() => return Ok(Keyring::unwrap(wrapped)?),
            path => path.ok_or(UnwrapError::NoIdentity)?,
        };
        match self.unwrap_with(path, wrapped) {
            Err(error) if self.or_keyring => Keyring::unwrap(wrapped).map_err(|_| error),
            unwrapped => unwrapped,
        }
    }

    fn unwrap_with(&self, path: PathBuf, wrapped: &str) -> Result<Secret, UnwrapError> {
        let passphrase = || match (&self.passphrase_file, self.ask_for_passphrase) {
            (Some(path), _) => read_passphrase(path),
            (None, Some(ask)) => ask(),
            (None, None) => Err(io::Error::other("give --passphrase-file")),
        };
        scrubbed_deeply(|| {
            let mut read = self.read.lock();
            let identity = match &mut read.identity {
                Some(identity) => identity,
                none => none.insert(IdentityFile::new(path.clone())?.open(passphrase)?),
            };
            identity.unwrap(wrapped).map_err(|error| match error {
                control::WrapError::WrongIdentity => UnwrapError::NotForIt(path),
                _ => UnwrapError::Damaged,
            })
        })
    }

    pub(crate) fn disk_passphrase(&self) -> io::Result<Option<String>> {
        let mut read = self.read.lock();
        if let (None, Some(path)) = (&read.disk_passphrase, &self.disk_passphrase_file) {
            read.disk_passphrase = Some(scrubbed_deeply(|| read_passphrase(path))?);
        }
        Ok(read.disk_passphrase.clone())
    }

    /// The files that may open a disk.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        let files = [&self.identity, &self.disk_passphrase_file];
        files.into_iter().filter_map(Option::as_deref)
    }

    pub(crate) fn are_given(&self) -> bool {
        self.files().next().is_some()
    }

    /// Forgets what has been read, when the result is dropped.
    pub(crate) fn for_now(&self) -> impl Drop + use<> {
        struct Forget(Arc<Mutex<Read>>);
        impl Drop for Forget {
            fn drop(&mut self) {
                *self.0.lock() = Read::default();
            }
        }
        Forget(Arc::clone(&self.read))
    }
}

/// Shows no path, since a user may have given the secret in its place.
impl std::fmt::Debug for DiskKeys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "DiskKeys(given: {})", self.are_given())
    }
}
