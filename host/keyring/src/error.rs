//! Why an action on the host failed.

use std::io;
use std::path::{Path, PathBuf};

use control::host::{HostError, IDENTITY_FILES, KeyringError};
use control::{ClientError, NoOutcome, SocketError, WrapError};

/// Why an action on the host, or on one of its members, failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or a folder cannot be used.
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    /// The host's recipients cannot be read.
    #[error(transparent)]
    Recipients(#[from] HostError),
    /// age failed.
    #[error(transparent)]
    Wrap(#[from] WrapError),
    /// What was given opens no copy of the host's identity.
    #[error("the host's identity stays closed: {0}")]
    Closed(String),
    /// Neither copy can be read.
    #[error(
        "the host's identity is lost. Restore {} from its backup. While the host is still \
         unlocked, `cryptvmm setup` with --to or --passphrase also saves its keys.",
        IDENTITY_FILES[0]
    )]
    NoIdentity,
    /// It has never had one.
    #[error("this host is not set up. Run `sudo cryptvmm setup`.")]
    NotSetUp,
    /// The identity has no room for more keys.
    #[error("the host's identity is too large: its recipients have been changed too often")]
    TooLarge,
    /// The keyring is locked or does not work.
    #[error(transparent)]
    Keyring(#[from] KeyringError),
    /// The keyring could not be started.
    #[error("the keyring does not start: {0}")]
    NotStarted(String),
    /// The keyring waits for no pings.
    #[error(
        "this host needs no pings. `cryptvmm setup --lock-unless-pinged DURATION` asks for them."
    )]
    NoDeadline,
    /// The time for a ping had run out.
    #[error("the ping came too late, so the host locks itself. `cryptvmm unlock` resumes it.")]
    LatePing,
    /// The host's file has a period that is none.
    #[error("{file}: lock_unless_pinged: {0:?} is not a duration such as 10m", file = memory_backend::host::HOST_FILE)]
    Period(String),
    /// A member refused, or does not answer.
    #[error(transparent)]
    Member(#[from] ClientError),
    /// The same.
    #[error(transparent)]
    Silent(#[from] NoOutcome),
    /// The key module holds something for a process that is no member.
    #[error(
        "it holds keys or plaintext, and has no socket that reaches them. End it, or wait for its end."
    )]
    Unlisted,
    /// These members keep the recipients from being changed.
    #[error("the recipients cannot be changed now, for {0}")]
    NotReady(String),
    /// These members have not taken the new ones.
    #[error("not everything has the new recipients, for {0}. Mend that, and run this again.")]
    NotTold(String),
    /// The other end of an unlock is not what it should be.
    #[error("the other end of the unlock has sent something else than cryptvmm would")]
    Garbled,
    /// A socket cannot be made.
    #[error(transparent)]
    Socket(#[from] SocketError),
    /// The keyring's memory cannot be made.
    #[error(transparent)]
    Memory(#[from] memory_backend::SetupError),
    /// It cannot be read.
    #[error(transparent)]
    Access(#[from] memory_backend::AccessError),
    /// It was not wiped whole.
    #[error(transparent)]
    Action(#[from] memory_backend::ActionError),
    /// Some other system call failed.
    #[error(transparent)]
    System(#[from] io::Error),
}

pub(crate) fn at(path: impl AsRef<Path>) -> impl Fn(io::Error) -> Error {
    move |cause| Error::File(path.as_ref().into(), cause)
}
