//! What can go wrong. No error carries a byte of a key.

use std::io;
use std::path::PathBuf;

/// Why a key cannot be read or kept, or a signer changed.
#[derive(Debug, thiserror::Error)]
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
    #[error(
        "it is {0}. The signer takes RSA of 2048, 3072 or 4096 bits, ECDSA P-256 and P-384, and Ed25519."
    )]
    Unsupported(String),
    /// An RSA-PSS key is limited to this hash.
    #[error(
        "it is an RSA-PSS key that is limited to {0}. The signer has only SHA-256, SHA-384 and SHA-512, for the mask too."
    )]
    UnsupportedHash(String),
    /// SSH does not sign with PSS.
    #[error("it is an RSA-PSS key, which SSH cannot use")]
    NotForSsh,
    /// OpenSSL failed.
    #[error("OpenSSL could not generate the key")]
    NotGenerated,
    /// The file is something else, which this describes.
    #[error("it is {0}")]
    NotACertificate(&'static str),
    /// None of the certificates is the key's.
    #[error("it is for another key")]
    OtherKeysCertificate,
    /// The certificates are for none of the keys.
    #[error(
        "it is for none of the signer's keys. If it came with a new key, give the two together."
    )]
    NoKeyForCertificate,
    /// The certificates are for a key that had this label.
    #[error("it is for a retired key of {0:?}, and not for the one that has that label now")]
    RetiredKeysCertificate(String),
    /// The chain has more than this many bytes.
    #[error("the key's chain is over the limit of {0} bytes")]
    ChainTooLong(usize),
    /// A key has this label already.
    #[error(
        "the signer has a key {0:?} already. `cryptvmm signer replace` passes its label to a new one."
    )]
    LabelInUse(String),
    /// The key is there already, with this label.
    #[error("the signer has this key already, as {0:?}")]
    KeyInUse(String),
    /// No key has this name.
    #[error("the signer has no key {0:?}. `cryptvmm signer list` shows those that it has.")]
    NoSuchKey(String),
    /// No retired key has this name.
    #[error("the signer has no retired key {0:?}")]
    NoRetiredKey(String),
    /// The signer has this many keys, and no more room.
    #[error(
        "the signer has room for only {0} keys. `cryptvmm signer remove --retired` makes some."
    )]
    Full(usize),
    /// Keys cannot come or go during a lock.
    #[error("the signer is locked. `cryptvmm ctl unlock` unlocks it.")]
    Locked,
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
    /// A label is empty, or has more than this many bytes.
    #[error("a label must have from 1 to {0} bytes")]
    LabelLength(usize),
    /// A key came for a recipient that the signer does not have.
    #[error("the key's recipient has been used, or a lock has destroyed it. Try again.")]
    NotExpected,
    /// A signer has no such method and path.
    #[error("there is no {0}: a signer has /keys, /certificates, /metrics and /clear")]
    NoSuchRoute(String),
    /// Nothing answers at this API socket.
    #[error("no signer answers at {path}: {1}. Is one running with that --api-sock?", path = .0.display())]
    Unreachable(PathBuf, io::Error),
    /// This is neither the name nor the number of a group.
    #[error("there is no group {0:?}")]
    NoSuchGroup(String),
    /// This is not a socket's mode.
    #[error(
        "{0:?} is not a mode for a socket. It is octal and lets the owner write, as 0660 does."
    )]
    NotAMode(String),
    /// The socket could not be given to its group.
    #[error("cannot give it that group ({0}). The signer's user must be root, or a member.")]
    GroupRefused(io::Error),
    /// A signer in another process refused, or its reply made no sense.
    #[error(transparent)]
    Remote(#[from] control::ClientError),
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
