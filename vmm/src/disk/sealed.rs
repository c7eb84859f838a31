//! Keeps the keys of a command as a VM keeps its disks': sealed, and opened for each piece of work.
//!
//! A lock holds the command up until an unlock, and a wipe ends it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use control::{Attempt, Failure, Subject};
use luks::{KEY_BYTES, Layout, Xts};
use memory_backend::{
    Config, EncryptedMemory, KeyRoot, Memory, PAGE_SIZE, Secret, scrubbed_deeply,
};
use parking_lot::{RwLock, RwLockReadGuard};

use super::{Canceller, CommandError};

/// How often a locked command looks whether it is to go on, or to end.
const LOOK: Duration = Duration::from_millis(200);

/// The memory for the keys of one command.
pub struct SealedKeys {
    /// Only its accessor is used, so its Clear stays empty.
    memory: Arc<EncryptedMemory>,
    is_locked: RwLock<bool>,
    pub(super) canceller: Canceller,
}

/// A lock waits for as long as there is one, so a key may be unsealed meanwhile.
pub(super) struct InUse<'a> {
    memory: &'a EncryptedMemory,
    _no_lock: RwLockReadGuard<'a, bool>,
}

/// Where a key is in that memory.
pub(super) struct Place(Range<usize>);

impl SealedKeys {
    /// A clone of the `canceller` can end the command.
    pub fn new(root: KeyRoot, canceller: Canceller) -> Result<Self, CommandError> {
        let mut config = Config::new(PAGE_SIZE);
        config.protection.key_root = root;
        let (memory, is_locked) = (Arc::new(EncryptedMemory::new(config)?), RwLock::new(false));
        Ok(Self {
            memory,
            is_locked,
            canceller,
        })
    }

    /// Waits out any lock. A thread may have only one at a time.
    pub(super) fn in_use(&self) -> Result<InUse<'_>, CommandError> {
        loop {
            let (memory, _no_lock) = (&*self.memory, self.is_locked.read());
            self.canceller.check()?;
            if !*_no_lock {
                return Ok(InUse { memory, _no_lock });
            }
            drop(_no_lock);
            std::thread::sleep(LOOK);
        }
    }
}

impl InUse<'_> {
    /// Each key of a command has its own `number`.
    pub(super) fn seal(&self, number: usize, key: Secret) -> Result<Place, CommandError> {
        let start = number * KEY_BYTES;
        self.memory.write(start, &key)?;
        Ok(Place(start..start + key.len()))
    }

    /// `work` runs on stack that is then scrubbed.
    pub(super) fn with<T>(
        &self,
        Place(place): &Place,
        work: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, CommandError> {
        scrubbed_deeply(|| {
            let key = &mut [0; KEY_BYTES][..place.len()];
            self.memory.read(place.start, key)?;
            Ok(work(key))
        })
    }

    /// The same, with the key expanded, and the tweak of the data at `offset`.
    pub(super) fn with_cipher<T>(
        &self,
        (place, layout): (&Place, Layout),
        offset: u64,
        work: impl FnOnce(&Xts, u64) -> T,
    ) -> Result<T, CommandError> {
        let tweak = layout.first_tweak.wrapping_add(offset / 512);
        self.with(place, |key| work(&Xts::new(key, layout.sector), tweak))
    }
}

impl Subject for SealedKeys {
    fn name(&self) -> &'static str {
        "job"
    }

    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        if !attempt.is_first() {
            return Ok(());
        }
        attempt.seal(|key| {
            let mut is_locked = self.is_locked.write();
            self.memory.lock(key, &[])?;
            *is_locked = true;
            Ok(())
        })
    }

    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure> {
        self.memory.unlock(&keys[0])?;
        *self.is_locked.write() = false;
        Ok(())
    }

    fn wipe(&self) -> Result<(), Failure> {
        self.canceller.ask_to_stop();
        Ok(self.memory.wipe()?)
    }

    fn memory(&self) -> Result<Arc<EncryptedMemory>, Failure> {
        Ok(Arc::clone(&self.memory))
    }
}
