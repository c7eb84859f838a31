//! Why a lock, an unlock or a ping failed.

use std::io;

use memory_backend::ActionError;

use crate::host::HostError;
use crate::wrap::WrapError;

/// An error of another crate's own type, which `downcast_ref` gives back.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Why an action failed. A text in one is the subject's name.
#[derive(Debug, thiserror::Error)]
pub enum LifecycleError {
    /// Nobody could unlock.
    #[error(
        "this {0} cannot be locked: it was started without --lock-to, and has no recipients from \
         `cryptvmm setup`"
    )]
    NoRecipient(&'static str),
    /// It has taken new recipients, but not for the lock that is in force.
    #[error("the {0} is locked, and that lock is for the earlier recipients")]
    LockedToOthers(&'static str),
    /// The host's recipients cannot be read.
    #[error(transparent)]
    Host(#[from] HostError),
    /// Nothing waits for pings.
    #[error("this {0} needs no pings: it was started without --lock-unless-pinged")]
    NoDeadline(&'static str),
    /// The time for a ping had run out.
    #[error("the ping came too late, so the {0} locks itself. `cryptvmm ctl unlock` resumes it.")]
    LatePing(&'static str),
    /// There is nothing to unlock.
    #[error("the {0} is not locked")]
    NotLocked(&'static str),
    /// There is nothing to resize or seal.
    #[error("this {0} has no Clear")]
    NoMemory(&'static str),
    /// The kernel gave no random bytes, or no room for them.
    #[error("cannot make the key of the lock: {0}")]
    Key(io::Error),
    /// age failed.
    #[error(transparent)]
    Wrap(#[from] WrapError),
    /// The key is wrong, or a thread has been missed.
    #[error(transparent)]
    Memory(#[from] ActionError),
    /// A lock or an unlock is in force, but [`on_lock`](super::LockSettings::on_lock) failed.
    #[error(transparent)]
    Record(io::Error),
    /// The subject refused, or has missed a part of itself.
    #[error(transparent)]
    Subject(#[from] Failure),
}
