//! What opens a VM's encrypted disks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use control::host::{self, Keyring, KeyringError};
use control::{Identity, IdentityError, IdentityFile, read_key_file, read_passphrase};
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
    /// The same, but all of its bytes count.
    pub disk_key_file: Option<PathBuf>,
    read: Arc<Mutex<Read>>,
}

/// What has opened a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyFile {
    Identity,
    Passphrase,
    Whole,
}

#[derive(Default)]
struct Read {
    identity: Option<Identity>,
    passphrases: Option<Vec<(KeyFile, Vec<u8>)>>,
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
                control::WrapError::Plugin(_) => IdentityError::Unusable(path, error).into(),
                _ => UnwrapError::Damaged,
            })
        })
    }

    /// Takes passphrases that have been read, in the place of those files.
    pub fn use_passphrases(&self, all: Vec<Vec<u8>>) {
        self.read.lock().passphrases = Some(
            all.into_iter()
                .map(|it| (KeyFile::Passphrase, it))
                .collect(),
        );
    }

    /// Those of its identity's recipients that `wrapped` has, once that has been read.
    pub(crate) fn recipients_in(&self, wrapped: &str) -> Vec<String> {
        let read = self.read.lock();
        scrubbed_deeply(|| {
            read.identity
                .iter()
                .flat_map(|it| it.recipients_in(wrapped))
                .collect()
        })
    }

    pub(crate) fn disk_passphrases(&self) -> io::Result<Vec<(KeyFile, Vec<u8>)>> {
        let mut read = self.read.lock();
        if read.passphrases.is_none() {
            let line = self
                .disk_passphrase_file
                .iter()
                .map(|it| Ok((KeyFile::Passphrase, read_passphrase(it)?.into())));
            let whole = self
                .disk_key_file
                .iter()
                .map(|it| Ok((KeyFile::Whole, read_key_file(it)?)));
            read.passphrases = Some(scrubbed_deeply(|| {
                line.chain(whole).collect::<io::Result<_>>()
            })?);
        }
        Ok(read.passphrases.clone().unwrap_or_default())
    }

    /// The files that may open a disk.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        let files = [
            &self.identity,
            &self.disk_passphrase_file,
            &self.disk_key_file,
        ];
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

/// Shows which files are given, and no path, since a user may have given the secret in its place.
impl std::fmt::Debug for DiskKeys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("DiskKeys")
            .field("identity", &self.identity.is_some())
            .field("passphrase_file", &self.passphrase_file.is_some())
            .field("disk_passphrase_file", &self.disk_passphrase_file.is_some())
            .field("disk_key_file", &self.disk_key_file.is_some())
            .finish_non_exhaustive()
    }
}
