//! Locks a space: leaves no plaintext and no key, until the key of the lock comes back.
//!
//! Nothing stops the program's threads. Each runs until it touches a page, and then waits.

use super::frames::{Pulled, Unmapped};
use super::locked::{Latecomers, LockedKeys};
use super::pager::Space;
use super::paging::Fate;
use crate::crypt::key::random;
use crate::crypt::keys::Keys;
use crate::crypt::locked::Locking;
use crate::sys::key_device;
use crate::sys::scrub::Scrubbed;
use crate::{ActionError, Fatal, LockKey};

impl Space {
    /// Whether it serves no fault, and has no key.
    pub fn is_locked(&self) -> bool {
        !self.locked.is_empty()
    }

    /// Seals all of Clear, and then the keys under the 32 random bytes of `key`. With
    /// [`ActionError::Pinned`] it is locked, but those pages are plaintext until [`Self::finish_lock`].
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
            if !stuck.is_empty() {
                self.late.salt = random()?;
                match LockKey::derived(stack, key, &self.late.salt) {
                    Ok(own) => self.late.key = Some(own),
                    Err(_) => return Ok(false),
                }
                self.late.sealed.reserve(stuck.len());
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

    /// Seals the pages that a lock had to leave, as far as their pins have ended. It needs no key.
    pub fn finish_lock(&mut self) -> Result<Result<(), ActionError>, Fatal> {
        if self.late.key.is_none() {
            return Ok(Ok(()));
        }
        self.wipe_unpinned()?;
        let mut pages = self.pages.clear();
        pages.retain(|page| !self.set_aside.contains(page));
        Scrubbed::deeply(|stack| (pages.into_iter()).try_for_each(|it| self.seal_late(stack, it)))?;
        self.frames.trim(0);
        if self.pages.resident() > 0 {
            return Ok(Err(ActionError::Pinned));
        }
        self.late.key = None;
        Ok(Ok(()))
    }

    fn seal_late(&mut self, stack: Scrubbed<'_>, page: usize) -> Result<(), Fatal> {
        let salt = random()?;
        let derive = |key: &LockKey| LockKey::derived(stack, key.expose(), &salt).ok();
        let Some(own) = self.late.key.as_ref().and_then(derive) else {
            return Ok(());
        };
        let (mut frames, mut pulled) = (self.frames.outgoing(&self.headroom), Pulled::Pinned);
        frames.pull(page..page + 1, |_, outcome| pulled = outcome)?;
        if pulled == Pulled::Taken {
            let mut locking = Locking::new(stack, own)?;
            locking.seal_state(frames.bytes())?;
            let (sealed, _) = locking.finish();
            self.late.sealed.push((page, LockedKeys { salt, sealed }));
        }
        if matches!(pulled, Pulled::Taken | Pulled::Absent) {
            self.pages.set_sealed(page, None);
        }
        Ok(())
    }

    /// Moves them to Crypt, whose keys are back.
    fn open_latecomers(&mut self, stack: Scrubbed<'_>, key: &[u8]) -> Result<(), Fatal> {
        let derive = |key: &[u8], salt: &[u8]| {
            let derived = self.headroom.lend(|| LockKey::derived(stack, key, salt));
            derived.map_err(Fatal::during("derive a key"))
        };
        for (page, LockedKeys { salt, sealed }) in &self.late.sealed {
            let own = derive(derive(key, &self.late.salt)?.expose(), salt)?;
            let own = sealed.key(stack, own.expose()).ok_or(Fatal::BadParcel)?;
            let mut scratch = self.frames.scratch();
            sealed.open_state(&own, scratch.bytes())?;
            self.pages.set_sealed(*page, self.store.seal(scratch)?[0]);
        }
        self.late = Latecomers::default();
        Ok(())
    }

    /// For a space that was made during a lock, and has no page yet: takes whatever root there now is.
    pub fn start_after_lock(&self) -> Result<(), ActionError> {
        self.join_key_module()?;
        self.store.renew_unused_root()
    }

    /// Undoes [`leave_key_module`](crate::host::leave_key_module).
    fn join_key_module(&self) -> Result<(), ActionError> {
        // If the module is needed, its lack shows in the next step.
        let _ = key_device::come_back();
        (self.frames.hold_again()).map_err(|_| ActionError::NoKeyModule)
    }

    /// Lets the program go on, given the key of the lock.
    pub fn unlock(&mut self, key: &[u8]) -> Result<Result<(), ActionError>, Fatal> {
        if !self.is_locked() {
            return Ok(Err(ActionError::NotLocked));
        }
        if let Err(refusal) = self.join_key_module() {
            return Ok(Err(refusal));
        }
        let opened = Scrubbed::deeply(|stack| {
            let open = |locked: &LockedKeys| {
                let derive = || LockKey::derived(stack, key, &locked.salt);
                let own = (self.headroom.lend(derive)).map_err(|_| ActionError::NoMemory)?;
                let own = locked.sealed.key(stack, own.expose());
                own.ok_or(ActionError::WrongKey)
            };
            // All are tried first, so that a failure leaves every one locked.
            if let Some(refusal) = self.locked.iter().find_map(|locked| open(locked).err()) {
                return Ok(Err(refusal));
            }
            for (keys, locked) in self.store.keys().zip(&self.locked) {
                let own = open(locked).map_err(|_| Fatal::Crypto("derive a key"))?;
                if let Err(no_root) = locked.sealed.open_keys(&own, keys)? {
                    self.store.keys().for_each(Keys::empty_vault);
                    return Ok(Err(no_root));
                }
            }
            self.open_latecomers(stack, key).map(Ok)
        })?;
        if opened.is_ok() {
            self.locked.clear();
            self.bring_back_kept()?;
        }
        Ok(opened)
    }
}
