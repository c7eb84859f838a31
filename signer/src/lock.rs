//! Locks, unlocks and wipes a signer, for the same `/clear` routes as a VM has.

use std::sync::Arc;

use control::{Machine, Recipients};
use memory_backend::LockKey;
use parking_lot::Mutex;

use crate::Signer;

/// What the routes act on.
pub struct Locker {
    signer: Arc<Signer>,
    recipients: Option<Recipients>,
    /// Held by the one lock or unlock in progress, which may be waiting for a TPM.
    changing: Mutex<()>,
    /// Held only for moments, since a status reads it on the API's one thread.
    wrapped_key: Mutex<Option<String>>,
    on_wipe: Box<dyn Fn() + Send + Sync>,
}

impl Locker {
    /// `recipients` can undo a lock. `on_wipe` is called once no key is left.
    pub fn new(
        signer: Arc<Signer>,
        recipients: Option<Recipients>,
        on_wipe: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            signer,
            recipients,
            changing: Mutex::new(()),
            wrapped_key: Mutex::new(None),
            on_wipe: Box::new(on_wipe),
        }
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
        let recipients = (self.recipients.as_ref())
            .ok_or("this signer cannot be locked: it was started without --lock-to")?;
        let _one_at_a_time = self.changing.lock();
        if self.wrapped_key().is_none() {
            let key = LockKey::generate().map_err(|error| error.to_string())?;
            let wrapped = recipients
                .wrap(key.expose())
                .map_err(|error| error.to_string())?;
            let _paused = self.signer.pause();
            (self.signer.memory().lock(key, &[])).map_err(|error| error.to_string())?;
            *self.wrapped_key.lock() = Some(wrapped);
        }
        Ok(())
    }

    fn unlock(&self, key: &[u8]) -> Result<(), String> {
        let _one_at_a_time = self.changing.lock();
        (self.signer.memory().unlock(key)).map_err(|error| error.to_string())?;
        *self.wrapped_key.lock() = None;
        Ok(())
    }

    fn ping(&self) -> Result<(), String> {
        Err("a signer needs no pings".into())
    }

    fn wipe(&self) {
        self.signer.wipe();
        (self.on_wipe)();
    }
}
