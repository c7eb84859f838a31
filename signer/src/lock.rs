//! Locks, unlocks and wipes a signer, for the same `/clear` routes as a VM has.

use std::sync::Arc;

use control::{Machine, Recipients};
use memory_backend::{ActionError, LockKey};
use parking_lot::Mutex;

use crate::{Error, Signer};

/// What the routes act on.
pub struct Locker {
    signer: Arc<Signer>,
    recipients: Option<Recipients>,
    /// Held by the one lock or unlock in progress, which may be waiting for a TPM.
    changing: Mutex<()>,
    /// Held only for moments, since a status reads it on the API's one thread.
    wrapped_key: Mutex<Option<String>>,
    on_wipe: Box<dyn Fn(Result<(), ActionError>) + Send + Sync>,
}

impl Locker {
    /// `recipients` can undo a lock. `on_wipe` is told how a wipe has come out.
    pub fn new(
        signer: Arc<Signer>,
        recipients: Option<Recipients>,
        on_wipe: impl Fn(Result<(), ActionError>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            signer,
            recipients,
            changing: Mutex::new(()),
            wrapped_key: Mutex::new(None),
            on_wipe: Box::new(on_wipe),
        }
    }

    /// Waits for the signatures in hand and locks, unless it is locked already.
    pub fn lock_keys(&self) -> Result<(), Error> {
        let recipients = self.recipients.as_ref().ok_or(Error::NoRecipients)?;
        let _one_at_a_time = self.changing.lock();
        if self.wrapped_key().is_none() {
            let key = LockKey::generate()?;
            let wrapped = recipients.wrap(key.expose())?;
            let _paused = self.signer.pause();
            self.signer.forget_deliveries();
            self.signer.memory().lock(key, &[])?;
            *self.wrapped_key.lock() = Some(wrapped);
        }
        Ok(memory_backend::host::overwrite_saved_registers()?)
    }

    pub(crate) fn signer(&self) -> &Arc<Signer> {
        &self.signer
    }

    /// Undoes [`Self::lock_keys`], given the unwrapped key.
    pub fn unlock_keys(&self, key: &[u8]) -> Result<(), Error> {
        let _one_at_a_time = self.changing.lock();
        self.signer.memory().unlock(key)?;
        *self.wrapped_key.lock() = None;
        Ok(())
    }
}

impl Machine for Locker {
    fn can_lock(&self) -> bool {
        self.recipients.is_some()
    }

    fn wrapped_key(&self) -> Option<String> {
        self.wrapped_key.lock().clone()
    }

    fn lock(&self) -> Result<(), String> {
        self.lock_keys().map_err(|error| error.to_string())
    }

    fn unlock(&self, key: &[u8]) -> Result<(), String> {
        self.unlock_keys(key).map_err(|error| error.to_string())
    }

    fn ping(&self) -> Result<(), String> {
        Err("a signer needs no pings".into())
    }

    fn wipe(&self) -> Result<(), String> {
        let outcome = self.signer.wipe();
        let answer = outcome.as_ref().map_err(ToString::to_string).copied();
        (self.on_wipe)(outcome);
        answer
    }
}
