//! The state that the pager, the evictor, the keeper and the accessor share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Sender;

use parking_lot::Mutex;

use crate::crypt::cipher::Crypt;
use crate::crypt::locked::Locked;
use crate::crypt::pages::PageTable;
use crate::memory::bounce::BounceReserve;
use crate::policy::Chooser;
use crate::policy::budget::{BOUNCE_FRAMES, Budget};
use crate::region::gate::{Gate, IfLocked, Mode};
use crate::region::mover;
use crate::region::pool::Pool;
use crate::region::recency::Sampler;
use crate::region::trace::Trace;
use crate::stats::Counters;
use crate::sys::uffd::Uffd;
use crate::units::page_count;
use crate::{AccessError, ActionError, Config, Fatal, Protection, SetupError, Stats};

pub(crate) struct Engine {
    pub(crate) pool: Pool,
    pub(crate) uffd: Arc<Uffd>,
    pub(crate) bounce: BounceReserve,
    pub(crate) crypt: Crypt,
    pub(crate) pages: PageTable,
    pub(crate) policy: Mutex<Chooser>,
    pub(crate) trace: Option<Trace>,
    pub(crate) sampler: Mutex<Option<Sampler>>,
    pub(crate) gate: Gate,
    pub(crate) counters: Counters,
    pub(crate) protection: Protection,
    pub(crate) threads: usize,
    pub(crate) is_unswappable: bool,
    /// Present while locked. Held by the one lock or unlock in progress.
    pub(crate) parcels: Mutex<Option<Locked>>,
    /// Held by the one resize in progress. True once a size has been chosen by request.
    pub(crate) resizing: Mutex<bool>,
    /// Held by the one request for advice in progress.
    pub(crate) advising: Mutex<()>,
    pub(crate) is_saving: AtomicBool,
    /// Held by the one wipe in progress.
    pub(crate) wiping: Mutex<()>,
    /// To the thread that reports a fatal error. `None` dismisses it.
    pub(crate) news: Sender<Option<Fatal>>,
    #[cfg(feature = "test-hooks")]
    pub(crate) panic_on_fault: AtomicBool,
}

impl Engine {
    pub(crate) fn new(
        config: &mut Config,
        news: Sender<Option<Fatal>>,
    ) -> Result<Self, SetupError> {
        let pages = page_count(config.size)?;
        let restore = config.restore.take();
        if let Some(saved) = restore.as_ref().map(|restore| restore.snapshot.size())
            && saved != config.size
        {
            return Err(SetupError::SnapshotSize(saved));
        }
        let sealed =
            |section: usize| (restore.as_ref()).map_or(0, |it| it.records[section].present());
        let budget = Budget::new(config.clear_pages, config.threads, pages)?;
        let uffd = Arc::new(Uffd::open(config.protection.paging)?);
        let bounce = BounceReserve::new()?;
        let (mover, is_unswappable) = mover::new(&uffd, pages, &bounce.frames)?;
        Ok(Self {
            pool: Pool::new(mover, budget),
            uffd,
            bounce,
            pages: PageTable::new(pages, sealed),
            crypt: Crypt::new(pages, &config.protection, restore)?,
            policy: Mutex::new(Chooser::new(config.policy, pages, budget)),
            trace: config.trace.take().map(Trace::new),
            sampler: Mutex::new(None),
            gate: Gate::default(),
            counters: Counters::default(),
            protection: config.protection.clone(),
            threads: config.threads,
            is_unswappable,
            parcels: Mutex::new(None),
            resizing: Mutex::new(false),
            advising: Mutex::new(()),
            is_saving: false.into(),
            wiping: Mutex::new(()),
            news,
            #[cfg(feature = "test-hooks")]
            panic_on_fault: false.into(),
        })
    }

    /// Runs one step that moves frames or uses keys. If it fails or panics, the process ends.
    pub(crate) fn step<T>(
        &self,
        if_locked: IfLocked,
        work: impl FnOnce() -> Result<T, Fatal>,
    ) -> Result<T, AccessError> {
        let pass = self.gate.enter(if_locked)?;
        self.or_die(pass, |_| work())
    }

    /// Runs a step with every other thread kept out, and takes the gate `from` one mode `to`
    /// another. The step returns `None` if pinned pages defeat it, which leaves the mode as it was.
    pub(crate) fn alone<T>(
        &self,
        from: Mode,
        to: Mode,
        work: impl FnOnce() -> Result<Option<T>, Fatal>,
    ) -> Result<T, ActionError> {
        let hold = self.gate.hold();
        match hold.mode {
            mode if mode == from => {}
            Mode::Shut => return Err(ActionError::Wiped),
            Mode::Locked => return Err(ActionError::Locked),
            _ => return Err(ActionError::NotLocked),
        }
        let outcome = self.or_die(hold, |hold| {
            // After a failure nobody may come in before the wipe.
            hold.mode = Mode::Locked;
            let outcome = work()?;
            hold.mode = if outcome.is_some() { to } else { from };
            Ok(outcome)
        })?;
        match outcome {
            _ if self.gate.is_shut() => Err(ActionError::Wiped),
            outcome => outcome.ok_or(ActionError::Pinned),
        }
    }

    /// Gives up `pass` before it dies, since a wipe waits for those inside the gate.
    fn or_die<P, T>(
        &self,
        mut pass: P,
        work: impl FnOnce(&mut P) -> Result<T, Fatal>,
    ) -> Result<T, AccessError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut pass)));
        drop(pass);
        match outcome.unwrap_or(Err(Fatal::Panic)) {
            Ok(value) => Ok(value),
            // A wipe that could not wait for this step has taken its keys or frames.
            Err(_) if self.gate.is_shut() => Err(AccessError::Wiped),
            Err(fatal) => self.die(fatal),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let (usage, counters) = (self.pool.usage(), &self.counters);
        let (warm_keys, exposed) = self.crypt.keys.exposure();
        Stats {
            pages: usage.budget.pages,
            resident: usage.resident,
            peak: usage.peak,
            frames: usage.frames + BOUNCE_FRAMES,
            crypt: self.crypt.pages.load(Relaxed) + counters.parked.load(Relaxed),
            warm_keys,
            exposed,
            faults: counters.faults.load(Relaxed),
            prefetched: counters.prefetched.load(Relaxed),
            prefetch_hits: counters.prefetch_hits.load(Relaxed),
            fault_nanoseconds: counters.fault_nanoseconds.load(Relaxed),
            evictions: counters.evictions.load(Relaxed),
            bounced: counters.bounced.load(Relaxed),
            hits_seen: counters.hits_seen.load(Relaxed),
            rekeys: counters.rekeys.load(Relaxed),
            metadata_bytes: self.pages.len()
                + self.policy.lock().metadata_bytes()
                + self.crypt.arena.metadata_bytes()
                + self.crypt.keys.metadata_bytes(),
        }
    }
}
