//! Locks a memory: leaves no plaintext and no key, until the key of the lock comes back.

use std::sync::atomic::Ordering::Relaxed;

use super::engine::Engine;
use super::gate::Mode;
use crate::crypt::key::ExpandedKey;
use crate::crypt::locked::{Locked, Locking};
use crate::crypt::pages::State;
use crate::sys::scrub::Scrubbed;
use crate::{ActionError, Fatal, LockKey, Secret};

impl Engine {
    pub(crate) fn lock(&self, key: LockKey, state: &[u8]) -> Result<(), ActionError> {
        let mut slot = self.parcels.lock();
        let parcels = self.alone(Mode::Open, Mode::Locked, || {
            Scrubbed::deeply(|stack| self.pack(Locking::new(stack, key)?, state))
        })?;
        *slot = Some(parcels);
        self.bounce.recall();
        if self.gate.is_shut() {
            *slot = None;
        }
        Ok(())
    }

    fn pack(&self, mut locking: Locking<'_>, state: &[u8]) -> Result<Option<Locked>, Fatal> {
        let is_empty = self.empty_clear(|mut unmapped| {
            unmapped.iter_mut().try_for_each(|(page, frame)| {
                // Nobody can look before the page is back.
                page.state = State::Zero;
                locking.seal_page(page.number(), frame)
            })
        })?;
        if !is_empty {
            let (locked, key) = locking.finish();
            return self.unpack(&key, &locked).map(|()| None);
        }
        locking.seal_keys_and_state(&self.crypt.keys, state)?;
        let (locked, _) = locking.finish();
        (self.counters.parked).store(locked.pages().count(), Relaxed);
        Ok(Some(locked))
    }

    pub(crate) fn unlock(&self, key: &[u8]) -> Result<Secret, ActionError> {
        let mut slot = self.parcels.lock();
        let parcels = match slot.as_ref() {
            _ if self.gate.is_shut() => return Err(ActionError::Wiped),
            parcels => parcels.ok_or(ActionError::NotLocked)?,
        };
        let state = Scrubbed::deeply(|stack| {
            let key = parcels.key(stack, key).ok_or(ActionError::WrongKey)?;
            let mut state = Secret::new(parcels.state_len).map_err(|_| ActionError::NoMemory)?;
            self.alone(Mode::Locked, Mode::Open, || {
                parcels.open_keys_and_state(&key, &self.crypt.keys, &mut state)?;
                self.unpack(&key, parcels).map(Some)
            })?;
            Ok::<_, ActionError>(state)
        })?;
        *slot = None;
        Ok(state)
    }

    fn unpack(&self, key: &ExpandedKey<'_>, locked: &Locked) -> Result<(), Fatal> {
        for (number, part) in locked.pages() {
            let mut page = self.pages.lock(number);
            let Some(mut frames) = self.take_frames(number, 1, || self.gate.is_shut())? else {
                break;
            };
            (frames.iter_mut()).try_for_each(|frame| part.open(key, frame))?;
            page.state = State::Clear;
            self.policy.lock().lists.faulted(number);
            frames.map(number)?;
        }
        self.counters.parked.store(0, Relaxed);
        Ok(())
    }
}
