//! Locks a memory: leaves no plaintext and no key, until the key of the lock comes back.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::{Gated, Mode};
use super::publisher::Publisher;
use super::steps::Steps;
use crate::crypt::cipher::Crypt;
use crate::crypt::key::ExpandedKey;
use crate::crypt::locked::{Locked, Locking};
use crate::crypt::pages::{Batch, Unmapped};
use crate::crypt::public::{Origin, PublicBytes};
use crate::memory::bounce::{BounceReserve, Recall};
use crate::sys::scrub::Scrubbed;
use crate::sys::sync::{AtomicUsize, Mutex};
use crate::sys::{key_device, registers};
use crate::{ActionError, Fatal, LockKey, PAGE_SIZE, Secret, Stats};

pub(super) struct Locker {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    bounce: Arc<BounceReserve>,
    evictor: Arc<Evictor>,
    publisher: Arc<Publisher>,
    /// Present while locked. Held by the one lock or unlock in progress.
    locked: Arc<Mutex<Option<Locked>>>,
    /// The pages of Clear that are in that.
    pages: std::sync::atomic::AtomicUsize,
    /// Counts the ends of locks and the starts of unlocks, so it is odd while all is locked.
    turns: AtomicUsize,
}

impl Locker {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        bounce: Arc<BounceReserve>,
        evictor: Arc<Evictor>,
        publisher: Arc<Publisher>,
        locked: Arc<Mutex<Option<Locked>>>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            bounce,
            evictor,
            publisher,
            locked,
            pages: 0.into(),
            turns: 0.into(),
        }
    }

    pub(super) fn lock(&self, key: LockKey, state: &[u8]) -> Result<(), ActionError> {
        self.with_locked(|place| {
            let locked = self.steps.run_alone(Mode::Open, Mode::Locked, |gated| {
                Scrubbed::deeply(|stack| self.pack(gated, Locking::new(stack, key)?, state))
            })?;
            *place = Some(locked);
            self.bounce.recall(Recall::Lock);
            self.turns.fetch_add(1, SeqCst);
            Ok(())
        })
    }

    /// Returns `None`, with Clear as it was, if pinned pages keep it from being emptied.
    fn pack(
        &self,
        gated: Gated<'_>,
        mut locking: Locking<'_>,
        state: &[u8],
    ) -> Result<Option<Locked>, Fatal> {
        let kernel = self.publisher.of_the_kernel();
        locking.make_room(self.clear.pool.usage().frames + kernel.len())?;
        let is_empty = self.evictor.empty_clear(gated, |mut frames| {
            frames.for_each(|page, frame| locking.seal_page(page, frame))
        })?;
        if !is_empty {
            let (locked, key) = locking.finish();
            return self.unpack(gated, &key, &locked).map(|()| None);
        }
        locking.seal_keys_and_state(&self.crypt.keys, state)?;
        // These come last, since they are many and the least secret.
        let mut seal = |page: &mut Unmapped<'_>, frame: &mut [u8]| locking.seal_page(page, frame);
        self.publisher.withdraw_these(gated, &kernel, &mut seal)?;
        let (mut locked, _) = locking.finish();
        locked.public_pages = kernel.len();
        self.pages.store(locked.pages().len(), Relaxed);
        Ok(Some(locked))
    }

    pub(super) fn unlock(&self, key: &[u8]) -> Result<Secret, ActionError> {
        self.with_locked(|place| {
            let locked = match place.as_ref() {
                _ if self.steps.gate.is_shut() => return Err(ActionError::Wiped),
                locked => locked.ok_or(ActionError::NotLocked)?,
            };
            // First, so that the module holds this stack. If it is needed, its lack shows below.
            let _ = key_device::come_back();
            let state = Scrubbed::deeply(|stack| {
                let key = locked.key(stack, key).ok_or(ActionError::WrongKey)?;
                self.open(&key, locked)
            })?;
            *place = None;
            Ok(state)
        })
    }

    fn open(&self, key: &ExpandedKey<'_>, locked: &Locked) -> Result<Secret, ActionError> {
        let mut state = Secret::new(locked.state_len).map_err(|_| ActionError::NoMemory)?;
        let mut has_root = Ok(());
        let opened = self.steps.run_alone(Mode::Locked, Mode::Open, |gated| {
            self.turns.fetch_add(1, SeqCst);
            has_root = match self.clear.pool.hold_again(&self.bounce.frames) {
                Ok(()) => locked.open_keys(key, &self.crypt.keys)?,
                Err(_) => Err(ActionError::NoKeyModule),
            };
            if has_root.is_err() {
                self.turns.fetch_add(1, SeqCst);
                return Ok(None);
            }
            self.bounce.lend_again();
            locked.open_state(key, &mut state)?;
            self.unpack(gated, key, locked).map(Some)
        });
        has_root.and(opened).map(|()| state)
    }

    fn unpack(
        &self,
        gated: Gated<'_>,
        key: &ExpandedKey<'_>,
        locked: &Locked,
    ) -> Result<(), Fatal> {
        let is_wiped = || self.steps.gate.is_shut();
        let (mut pages, mut bytes) = (locked.pages(), [0; PAGE_SIZE]);
        for (place, number) in pages.by_ref().take(locked.public_pages) {
            locked.open_page(key, place, &mut bytes)?;
            let page = self.clear.pages.lock_unmapped(number);
            (self.publisher).publish(gated, page, PublicBytes::vouched(&bytes, Origin::Kernel))?;
        }
        for (place, number) in pages {
            let mut page = Batch::from_iter([self.clear.pages.lock_unmapped(number)]);
            let Some(mut frames) = self.evictor.make_room(gated, &mut page, is_wiped)? else {
                break;
            };
            frames.for_each(|_, frame| locked.open_page(key, place, frame))?;
            self.clear.readmit(number);
            frames.map(&self.crypt)?;
        }
        self.pages.store(0, Relaxed);
        Ok(())
    }

    fn with_locked<T>(&self, work: impl FnOnce(&mut Option<Locked>) -> T) -> T {
        let outcome = work(&mut self.locked.lock());
        // A wipe that came meanwhile has not waited for it.
        if self.steps.gate.is_shut() {
            *self.locked.lock() = None;
        }
        outcome
    }

    #[cfg(feature = "test-hooks")]
    pub(super) fn keeps_anything(&self) -> bool {
        self.locked.lock().is_some()
    }

    /// Completes the counters that `read` gives. They count as locked only if that held throughout.
    pub(super) fn stats(&self, read: impl FnOnce() -> Stats) -> Stats {
        let turns = self.turns.load(SeqCst);
        let mut stats = read();
        if !self.steps.gate.is_shut() {
            stats.crypt += self.pages.load(Relaxed);
            stats.is_locked = turns % 2 == 1 && turns == self.turns.load(SeqCst);
            stats.has_stuck_thread = stats.is_locked && registers::has_missed_a_thread();
        }
        stats
    }
}
