//! Locks a space: leaves no plaintext and no key, until the key of the lock comes back.
//!
//! Nothing stops the program's threads. Each runs until it touches a page, and then waits.
#![forbid(unsafe_code)]

use super::Space;
use super::paging::Fate;
use crate::crypt::key::random;
use crate::crypt::locked::{Locked, Locking};
use crate::sys::scrub::Scrubbed;
use crate::{ActionError, Fatal, LockKey};

/// The keys of one shard. All the processes of a program are locked with one key, so each shard's
/// are sealed under a key that is derived from that and a random salt.
pub(super) struct LockedKeys {
    salt: [u8; 32],
    pub(super) sealed: Locked,
}

impl Space {
    /// Whether it serves no fault, and has no key.
    pub fn is_locked(&self) -> bool {
        !self.locked.is_empty()
    }

    /// Seals all of Clear, and then the keys under the 32 random bytes of `key`. With
    /// [`ActionError::Pinned`] it is locked, but those pages are still plaintext.
    pub fn lock(&mut self, key: &[u8]) -> Result<Result<(), ActionError>, Fatal> {
        if self.is_locked() {
            return Ok(Err(ActionError::Locked));
        }
        // With no shard, nothing would tell a wrong key from the right one.
        self.headroom
            .lend(|| self.store.make_room(1))
            .map_err(Fatal::Arena)?;
        self.wipe_unpinned()?;
        let stuck = self.take_out(&self.pages.clear(), Fate::Seal)?;
        self.frames.trim(0);
        let is_locked = Scrubbed::deeply(|stack| {
            let mut lockings = Vec::new();
            for _ in self.store.keys() {
                let salt = random()?;
                match self.headroom.lend(|| LockKey::derived(stack, key, &salt)) {
                    Ok(own) => lockings.push((salt, own)),
                    Err(_) => return Ok(false),
                }
            }
            self.locked.reserve(lockings.len());
            for (keys, (salt, own)) in self.store.keys().zip(lockings) {
                let mut locking = Locking::new(stack, own)?;
                locking.seal_keys_and_state(keys, &[])?;
                let (sealed, _) = locking.finish();
                self.locked.push(LockedKeys { salt, sealed });
            }
            Ok::<_, Fatal>(true)
        })?;
        match is_locked {
            true => Ok(stuck.is_empty().then_some(()).ok_or(ActionError::Pinned)),
            false => self.bring_back_kept().map(|()| Err(ActionError::NoMemory)),
        }
    }

    /// Lets the program go on, given the key of the lock.
    pub fn unlock(&mut self, key: &[u8]) -> Result<Result<(), ActionError>, Fatal> {
        if !self.is_locked() {
            return Ok(Err(ActionError::NotLocked));
        }
        let opened = Scrubbed::deeply(|stack| {
            let open = |locked: &LockedKeys| {
                let own = self
                    .headroom
                    .lend(|| LockKey::derived(stack, key, &locked.salt));
                let own = own.map_err(|_| ActionError::NoMemory)?;
                locked
                    .sealed
                    .key(stack, own.expose())
                    .ok_or(ActionError::WrongKey)
            };
            // All are tried first, so that a failure leaves every one locked.
            if let Err(refusal) = self
                .locked
                .iter()
                .try_for_each(|locked| open(locked).map(drop))
            {
                return Ok(Err(refusal));
            }
            for (keys, locked) in self.store.keys().zip(&self.locked) {
                let own = open(locked).map_err(|_| Fatal::Crypto("derive a key"))?;
                locked.sealed.open_keys_and_state(&own, keys, &mut [])?;
            }
            Ok::<_, Fatal>(Ok(()))
        })?;
        if opened.is_ok() {
            self.locked.clear();
            self.bring_back_kept()?;
        }
        Ok(opened)
    }
}
