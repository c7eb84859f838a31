//! Locks, unlocks and wipes a VM from any thread.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};

use memory_backend::{ActionError, EncryptedMemory};
use parking_lot::Mutex;

use crate::exit::Event;
use crate::{Exit, Stopper};

/// Why a lock, unlock or ping did not happen. The VM is as it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// Nobody could unlock.
    #[error("this VM cannot be locked: it was started without --lock-to")]
    NoRecipient,
    /// Nothing waits for pings.
    #[error("this VM needs no pings: it was started without --lock-unless-pinged")]
    NoDeadline,
    /// There is nothing to unlock.
    #[error("the VM is not locked")]
    NotLocked,
    /// The memory refused.
    #[error(transparent)]
    Memory(#[from] ActionError),
    /// The key of the lock could not be made or wrapped.
    #[error("cannot make the key of the lock: {0}")]
    Key(String),
    /// It is too late.
    #[error("the VM has ended")]
    Ended,
}

pub(crate) enum Request {
    Lock,
    Unlock(Vec<u8>),
    Ping,
}

pub(crate) type Reply = Sender<Result<(), LockError>>;

/// A handle on a VM. Requests wait until [`Vm::run`](crate::Vm::run) is called.
#[derive(Clone)]
pub struct Controller {
    pub(crate) stopper: Stopper,
    pub(crate) memory: Weak<EncryptedMemory>,
    pub(crate) can_lock: bool,
    pub(crate) wrapped_key: Arc<Mutex<Option<String>>>,
}

impl Controller {
    /// Pauses the VM, and seals its RAM, its registers and its keys under a key that only
    /// [`VmConfig::lock_to`](crate::VmConfig::lock_to) can unwrap. A locked VM stays as it is.
    ///
    /// The program's allocator should wipe what is freed, as `cryptvmm`'s does.
    pub fn lock(&self) -> Result<(), LockError> {
        self.ask(Request::Lock)
    }

    /// The key of the lock as an armoured age file, while the VM is locked.
    pub fn wrapped_key(&self) -> Option<String> {
        self.wrapped_key.lock().clone()
    }

    /// Resumes the VM, given the unwrapped key.
    pub fn unlock(&self, key: &[u8]) -> Result<(), LockError> {
        self.ask(Request::Unlock(key.into()))
    }

    /// Starts [`VmConfig::lock_unless_pinged`](crate::VmConfig::lock_unless_pinged) again.
    pub fn ping(&self) -> Result<(), LockError> {
        self.ask(Request::Ping)
    }

    /// Destroys the keys and Clear on this thread, whatever the others are doing, and ends the VM.
    pub fn wipe(&self) {
        if let Some(memory) = self.memory.upgrade() {
            memory.wipe();
        }
        self.stopper.send(Event::End(Ok(Exit::Stopped)));
    }

    fn ask(&self, request: Request) -> Result<(), LockError> {
        let (reply, answer) = channel();
        self.stopper.send(Event::Request(request, reply));
        answer.recv().unwrap_or(Err(LockError::Ended))
    }
}

impl control::Machine for Controller {
    fn can_lock(&self) -> bool {
        self.can_lock
    }

    fn wrapped_key(&self) -> Option<String> {
        self.wrapped_key()
    }

    fn lock(&self) -> Result<(), String> {
        self.lock().map_err(|error| error.to_string())
    }

    fn unlock(&self, key: &[u8]) -> Result<(), String> {
        self.unlock(key).map_err(|error| error.to_string())
    }

    fn ping(&self) -> Result<(), String> {
        self.ping().map_err(|error| error.to_string())
    }

    fn wipe(&self) {
        self.wipe();
    }
}
