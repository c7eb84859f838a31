//! The frames of Clear, and the count that bounds them.
//!
//! The pool is a row of *slots*, which a [`Mover`] backs. A slot is empty, holds a free (wiped)
//! frame, or is lent out as part of [`Frames`] or a [`Vacancy`]. Frames are made only here, only
//! while the count is below the limit, and leave only through [`Pool::trim`], wiped.
//!
//! The ledger's lock is never held across a system call or a pass over a frame.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Fatal;
use crate::policy::budget::Budget;
use crate::region::mover::{Mover, SLOTS};
use crate::sys::slots::SlotSet;
use crate::sys::uffd::Partial;
use crate::units::MAX_RUN;

const WORDS: usize = SLOTS / MAX_RUN;
/// How long a wiped frame may wait for reuse before the wipe is flushed to DRAM.
const IDLE: Duration = Duration::from_millis(10);

pub(crate) struct Pool {
    pub(crate) mover: Box<dyn Mover>,
    ledger: Mutex<Ledger>,
    frames_returned: Condvar,
    chores: Condvar,
}

struct Ledger {
    budget: Budget,
    /// The most frames that may exist. While Clear shrinks, it falls toward the new budget's.
    limit: usize,
    /// Frames that exist, wherever they are.
    frames: usize,
    empty: SlotSet<WORDS>,
    free: SlotSet<WORDS>,
    /// The free frames whose wipe may still sit in a cache.
    unflushed: SlotSet<WORDS>,
    /// Frames that hold plaintext now, bounce frames included.
    resident: usize,
    peak: usize,
    /// The evictor waits with no timeout.
    evictor_asleep: bool,
    closed: bool,
}

impl Ledger {
    fn available(&self) -> usize {
        (self.free.len() + self.limit).saturating_sub(self.frames)
    }

    fn add_resident(&mut self, count: usize) {
        self.resident += count;
        self.peak = self.peak.max(self.resident);
    }

    fn take_free(&mut self, want: usize) -> Option<Range<usize>> {
        let run = self.free.take(want)?;
        self.unflushed.remove(run.clone());
        Some(run)
    }
}

/// One consistent reading of the ledger.
pub(crate) struct Usage {
    pub(crate) budget: Budget,
    pub(crate) frames: usize,
    pub(crate) available: usize,
    pub(crate) resident: usize,
    pub(crate) peak: usize,
}

/// What the evictor should do next.
pub(crate) enum Chore {
    Evict,
    Flush,
    Exit,
}

impl Pool {
    pub(crate) fn new(mover: Box<dyn Mover>, budget: Budget) -> Self {
        Self {
            mover,
            ledger: Mutex::new(Ledger {
                budget,
                limit: budget.frames,
                frames: 0,
                empty: SlotSet::first(SLOTS),
                free: SlotSet::first(0),
                unflushed: SlotSet::first(0),
                resident: 0,
                peak: 0,
                evictor_asleep: false,
                closed: false,
            }),
            frames_returned: Condvar::new(),
            chores: Condvar::new(),
        }
    }

    /// Takes from 1 to `want` zeroed frames for the locked pages from `first` on, or none if the
    /// budget is spent.
    pub(crate) fn take(&self, first: usize, want: usize) -> Result<Option<Frames<'_>>, Fatal> {
        let mut ledger = self.ledger.lock();
        let room = ledger.limit.saturating_sub(ledger.frames).min(want);
        let (run, is_new) = match ledger.take_free(want) {
            Some(run) => (run, false),
            None => match (room > 0).then(|| ledger.empty.take(room)).flatten() {
                Some(run) => (run, true),
                None => return Ok(None),
            },
        };
        ledger.frames += if is_new { run.len() } else { 0 };
        ledger.add_resident(run.len());
        let running_low =
            ledger.available() < ledger.budget.low() && !ledger.budget.evicts_inline();
        drop(ledger);

        let no_frames = Fatal::during("get frames from the kernel");
        if is_new {
            self.mover.stock(run.clone()).map_err(&no_frames)?;
        }
        self.mover.assign(run.clone(), first).map_err(&no_frames)?;
        Ok(Some(Frames {
            pool: self,
            run,
            running_low,
        }))
    }

    /// Reserves from 1 to `want` empty slots to evict into, if any is left.
    pub(crate) fn vacancy(&self, want: usize) -> Option<Vacancy<'_>> {
        let run = self.ledger.lock().empty.take(want)?;
        Some(Vacancy {
            pool: self,
            filled: run.start,
            run,
        })
    }

    /// Waits a moment for another thread to finish an eviction.
    pub(crate) fn wait_for_frames(&self) {
        let mut ledger = self.ledger.lock();
        if ledger.available() == 0 {
            self.frames_returned
                .wait_for(&mut ledger, Duration::from_millis(1));
        }
    }

    /// Gives free frames back to the kernel while there are more than the limit allows or than
    /// the watermarks call for.
    pub(crate) fn trim(&self) -> Result<(), Fatal> {
        self.trim_to(self.usage().budget.high())
    }

    /// The same, but keeps no more than `free` of them.
    pub(crate) fn trim_to(&self, free: usize) -> Result<(), Fatal> {
        loop {
            let mut ledger = self.ledger.lock();
            let over_limit = ledger.frames.saturating_sub(ledger.limit);
            let spare = ledger.free.len().saturating_sub(free);
            let excess = over_limit.max(spare).min(MAX_RUN);
            let Some(run) = (excess > 0).then(|| ledger.take_free(excess)).flatten() else {
                return Ok(());
            };
            drop(ledger);

            self.mover.flush(run.clone());
            self.mover
                .release(run.clone())
                .map_err(Fatal::during("give frames back to the kernel"))?;
            let mut ledger = self.ledger.lock();
            ledger.frames -= run.len();
            ledger.empty.insert(run);
        }
    }

    /// Flushes the wipes of the frames that lie free.
    pub(crate) fn flush_idle(&self) {
        // Bounded, because under load new ones keep coming.
        let waiting = self.ledger.lock().unflushed.len();
        for _ in 0..waiting {
            let mut ledger = self.ledger.lock();
            let Some(run) = ledger.unflushed.take(MAX_RUN) else {
                return;
            };
            ledger.free.remove(run.clone());
            drop(ledger);
            self.mover.flush(run.clone());
            self.ledger.lock().free.insert(run);
        }
    }

    /// Sleeps until the evictor has something to do.
    pub(crate) fn next_chore(&self) -> Chore {
        let mut ledger = self.ledger.lock();
        loop {
            if ledger.closed {
                return Chore::Exit;
            } else if ledger.available() < ledger.budget.low() {
                return Chore::Evict;
            } else if ledger.unflushed.len() == 0 {
                ledger.evictor_asleep = true;
                self.chores.wait(&mut ledger);
                ledger.evictor_asleep = false;
            } else if self.chores.wait_for(&mut ledger, IDLE).timed_out() {
                return Chore::Flush;
            }
        }
    }

    pub(crate) fn usage(&self) -> Usage {
        let ledger = self.ledger.lock();
        Usage {
            budget: ledger.budget,
            frames: ledger.frames,
            available: ledger.available(),
            resident: ledger.resident,
            peak: ledger.peak,
        }
    }

    /// One step of a shrink: lowers the limit to `step` below the number of frames, but not below
    /// `target`. Returns the number of frames.
    pub(crate) fn lower_limit(&self, target: usize, step: usize) -> usize {
        let mut ledger = self.ledger.lock();
        ledger.limit = (ledger.limit).min(ledger.frames.saturating_sub(step).max(target));
        ledger.frames
    }

    /// Announces a budget that already holds, and starts the peak again.
    pub(crate) fn set_budget(&self, budget: Budget) {
        let mut ledger = self.ledger.lock();
        ledger.budget = budget;
        ledger.limit = budget.frames;
        ledger.peak = ledger.resident;
        self.chores.notify_one();
    }

    pub(crate) fn set_pace(&self, pace: usize) {
        self.ledger.lock().budget.pace = pace;
    }

    pub(crate) fn bounce_lent(&self, frames: usize) {
        self.ledger.lock().add_resident(frames);
    }

    pub(crate) fn bounce_returned(&self, frames: usize) {
        let mut ledger = self.ledger.lock();
        ledger.resident = ledger.resident.saturating_sub(frames);
    }

    /// Records that every frame has been wiped and released, and ends the evictor.
    pub(crate) fn close(&self) {
        let mut ledger = self.ledger.lock();
        (ledger.closed, ledger.frames, ledger.resident) = (true, 0, 0);
        self.chores.notify_one();
    }
}

/// A run of frames that only its holder can reach. Dropping it wipes and frees them,
/// which must happen before their pages are unlocked.
pub(crate) struct Frames<'pool> {
    pool: &'pool Pool,
    run: Range<usize>,
    /// Taking these crossed the low watermark.
    running_low: bool,
}

impl Frames<'_> {
    pub(crate) fn len(&self) -> usize {
        self.run.len()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let mover = &*self.pool.mover;
        self.run.clone().map(move |slot| {
            let (mapping, page) = mover.frame(slot);
            // SAFETY: the ledger lends a slot to one holder at a time, its frame is in no other
            // slot and not mapped, and `self` is borrowed mutably for as long as the slices live.
            unsafe { mapping.borrow(page..page + 1) }
        })
    }

    /// Maps the frames at `first` and the pages after it, and wakes whoever waits for them.
    pub(crate) fn map(mut self, first: usize) -> Result<(), Fatal> {
        let result = self.pool.mover.map(self.run.clone(), first);
        let moved = result.as_ref().map_or_else(|p| p.moved, |()| self.len());
        let vacated = self.run.start..self.run.start + moved;
        self.run.start = vacated.end;
        self.pool.ledger.lock().empty.insert(vacated);
        if self.running_low {
            // Only now, so that on a busy core the fault is answered first.
            self.pool.chores.notify_one();
        }
        result.map_err(|partial| Fatal::during("map a page")(partial.error))
    }
}

impl Drop for Frames<'_> {
    fn drop(&mut self) {
        if self.run.is_empty() {
            return;
        }
        self.pool.mover.recycle(self.run.clone());
        let mut ledger = self.pool.ledger.lock();
        ledger.free.insert(self.run.clone());
        ledger.unflushed.insert(self.run.clone());
        ledger.resident = ledger.resident.saturating_sub(self.run.len());
        let wake_evictor = ledger.evictor_asleep;
        drop(ledger);
        self.pool.frames_returned.notify_all();
        if wake_evictor {
            self.pool.chores.notify_one();
        }
    }
}

/// A run of empty slots, filled from the front with frames taken out of the mapping.
pub(crate) struct Vacancy<'pool> {
    pool: &'pool Pool,
    run: Range<usize>,
    filled: usize,
}

impl<'pool> Vacancy<'pool> {
    pub(crate) fn len(&self) -> usize {
        self.run.len()
    }

    /// Unmaps `pages` from every user, KVM included, in one step each, and keeps their frames.
    pub(crate) fn unmap(&mut self, pages: Range<usize>) -> Result<(), Partial> {
        let count = pages.len();
        assert!(self.filled + count <= self.run.end);
        let result = self.pool.mover.unmap(pages, self.filled);
        self.filled += result.as_ref().map_or_else(|p| p.moved, |()| count);
        result
    }

    /// The frames unmapped so far, in order.
    pub(crate) fn take_frames(&mut self) -> Frames<'pool> {
        let run = self.run.start..self.filled;
        self.run.start = self.filled;
        Frames {
            pool: self.pool,
            run,
            running_low: false,
        }
    }
}

impl Drop for Vacancy<'_> {
    fn drop(&mut self) {
        drop(self.take_frames());
        self.pool.ledger.lock().empty.insert(self.run.clone());
    }
}
