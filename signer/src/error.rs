//! What can go wrong. No error carries a byte of a key.

use std::io;

/// Why a key cannot be read or kept, or a signer changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// OpenSSL is missing.
    #[error("cannot load OpenSSL 3 ({0}). Fix it: sudo apt-get install openssl")]
    NoLibrary(String),
    /// The file is something else, which this describes.
    #[error("it is {0}")]
    NotAKey(&'static str),
    /// The passphrase could not be had.
    #[error("it has a passphrase, which cannot be read: {0}")]
    NoPassphrase(io::Error),
    /// The passphrase does not open the key.
    #[error("the passphrase is wrong, or the file is damaged")]
    WrongPassphrase,
    /// The key is of this other kind.
    #[error("it is {0}. The signer takes RSA of 2048, 3072 or 4096 bits, and ECDSA P-256.")]
    Unsupported(String),
    /// The key's numbers do not fit together.
    #[error("the key is damaged: its private and public parts do not match")]
    Damaged,
    /// Two keys have this label, or are the same.
    #[error("{0} is given twice: each key needs a file name of its own, and to be there once")]
    Duplicate(String),
    /// The key file is for recipients, and there is no identity.
    #[error("it needs --identity")]
    NeedsIdentity,
    /// The key file is for other recipients.
    #[error("--identity is not one of those that it was made for")]
    WrongIdentity,
    /// The file is no age file, or has been changed.
    #[error("it is damaged, or not from `cryptvmm signer import`")]
    NotAKeyFile,
    /// The module would replace some other file.
    #[error("it exists and is not our module, so it is left alone")]
    NotOurModule,
    /// A lock has nobody to wrap its key to.
    #[error("this signer cannot be locked: it was started without --lock-to")]
    NoRecipients,
    /// age failed.
    #[error(transparent)]
    Wrap(#[from] control::WrapError),
    /// The memory refused.
    #[error(transparent)]
    Action(#[from] memory_backend::ActionError),
    /// The memory could not be made.
    #[error(transparent)]
    Memory(#[from] memory_backend::SetupError),
    /// The host refused.
    #[error(transparent)]
    Io(#[from] io::Error),
}
