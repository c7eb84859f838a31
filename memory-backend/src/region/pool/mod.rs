//! The frames of Clear, and the count that bounds them.
//!
//! The pool is a row of *slots*, which a [`Mover`] backs. A slot is empty, holds a free (wiped)
//! frame, or is lent out as part of [`Frames`] or a [`Vacancy`]. Frames are made only here, only
//! while the count is below the limit, and leave only through [`Pool::trim`], wiped.
//!
//! The frames of public pages are not the pool's, but they come and go through it.
//!
//! The ledger's lock is never held across a system call or a pass over a frame.

mod protected;
mod public;

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::gate::{Gate, Gated, IfLocked, Mode, Pass};
use super::mover::{Mover, SLOTS};
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Mapped, Unmapped, unmap_all};
use crate::policy::budget::Budget;
use crate::sys::holder::Holder;
use crate::sys::mapping::Mapping;
use crate::sys::slots::SlotSet;
use crate::sys::sync::{Condvar, Mutex};
use crate::units::MAX_RUN;
use crate::{Fatal, PAGE_SIZE};
use protected::Protected;

const WORDS: usize = SLOTS / MAX_RUN;
/// How long a wiped frame may wait for reuse before the wipe is flushed to DRAM.
const IDLE: Duration = Duration::from_millis(10);
/// How long a wipe waits for a move, which waits for nothing but the kernel.
const LONGEST_MOVE: Duration = Duration::from_secs(10);

/// The frames of one memory.
pub struct Pool {
    mover: Box<dyn Mover>,
    /// Shut by a wipe, so that a thread which that has not waited for moves no frame under it.
    moves: Gate,
    ledger: Mutex<Ledger>,
    /// Held while any write protection is set or lifted.
    protected: Mutex<Protected>,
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
pub(super) struct Usage {
    pub(super) budget: Budget,
    pub(super) frames: usize,
    pub(super) available: usize,
    pub(super) resident: usize,
    pub(super) peak: usize,
}

/// What the evictor should do next.
pub(super) enum Chore {
    Evict,
    Flush,
    Exit,
}

impl Pool {
    pub(super) fn new(mover: Box<dyn Mover>, budget: Budget) -> Self {
        Self {
            protected: Mutex::new(Protected::none_of(mover.mapping().all().end)),
            mover,
            moves: Gate::default(),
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
            frames_returned: Condvar::default(),
            chores: Condvar::default(),
        }
    }

    /// The addresses that users of the memory see.
    pub(super) fn mapping(&self) -> &Mapping {
        self.mover.mapping()
    }

    /// Takes zeroed frames for the first of a run of `pages` or for more, and takes those pages with
    /// them. Returns `None` if the budget is spent.
    pub(super) fn take<'a>(
        &'a self,
        _: Gated<'a>,
        pages: &mut Batch<Unmapped<'a>>,
    ) -> Result<Option<Frames<'a>>, Fatal> {
        let _moving = self.begin_move()?;
        let (first, want) = (pages[0].number(), pages.len());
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
            pages: pages.drain(..run.len()).collect(),
            run,
            running_low,
        }))
    }

    /// Reserves from 1 to `want` empty slots to evict into, if any is left.
    pub(super) fn vacancy<'a>(&'a self, _: Gated<'a>, want: usize) -> Option<Vacancy<'a>> {
        let run = self.ledger.lock().empty.take(want)?;
        Some(Vacancy { pool: self, run })
    }

    /// Answers a fault on a page that is in Clear already.
    pub(super) fn map_again(&self, _: Gated<'_>, page: &Mapped<'_>) -> Result<(), Fatal> {
        let _moving = self.begin_move()?;
        let woken = self.mover.map_again(page.number());
        woken.map_err(Fatal::during("wake a thread"))
    }

    /// Copies from `offset` in a page, with no fault.
    pub(super) fn read(
        &self,
        _: Gated<'_>,
        page: &Mapped<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), Fatal> {
        self.copy_out(page.number(), offset, out)
    }

    fn copy_out(&self, page: usize, offset: usize, out: &mut [u8]) -> Result<(), Fatal> {
        let (_moving, view) = (self.begin_move()?, self.mover.own_view());
        view.read(page * PAGE_SIZE + offset, out);
        Ok(())
    }

    /// Copies to `offset` in a page, with no fault.
    pub fn write(
        &self,
        _: Gated<'_>,
        page: &Mapped<'_>,
        offset: usize,
        data: &[u8],
    ) -> Result<(), Fatal> {
        let (_moving, view) = (self.begin_move()?, self.mover.own_view());
        view.write(page.number() * PAGE_SIZE + offset, data);
        Ok(())
    }

    fn begin_move(&self) -> Result<Pass<'_>, Fatal> {
        let wiped = |error| Fatal::during("reach a frame")(io::Error::other(error));
        self.moves.enter(IfLocked::Fail).map_err(wiped)
    }

    /// Waits a moment for another thread to finish an eviction.
    pub(super) fn wait_for_frames(&self) {
        let mut ledger = self.ledger.lock();
        if ledger.available() == 0 {
            self.frames_returned
                .wait_for(&mut ledger, Duration::from_millis(1));
        }
    }

    /// Gives free frames back to the kernel while there are more than the limit allows or than
    /// the watermarks call for.
    pub fn trim(&self, gated: Gated<'_>) -> Result<(), Fatal> {
        self.trim_to(gated, self.usage().budget.high())
    }

    /// The same, but keeps no more than `free` of them.
    pub(super) fn trim_to(&self, _: Gated<'_>, free: usize) -> Result<(), Fatal> {
        let _moving = self.begin_move()?;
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
    pub(super) fn flush(&self, _: Gated<'_>) -> Result<(), Fatal> {
        let _moving = self.begin_move()?;
        // Bounded, because under load new ones keep coming.
        let waiting = self.ledger.lock().unflushed.len();
        for _ in 0..waiting {
            let mut ledger = self.ledger.lock();
            let Some(run) = ledger.unflushed.take(MAX_RUN) else {
                break;
            };
            ledger.free.remove(run.clone());
            drop(ledger);
            self.mover.flush(run.clone());
            self.ledger.lock().free.insert(run);
        }
        Ok(())
    }

    /// Sleeps until the evictor has something to do.
    pub(super) fn next_chore(&self) -> Chore {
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

    pub(super) fn usage(&self) -> Usage {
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
    pub(super) fn lower_limit(&self, target: usize, step: usize) -> usize {
        let mut ledger = self.ledger.lock();
        let lower = ledger.frames.saturating_sub(step).max(target);
        ledger.limit = ledger.limit.min(lower);
        ledger.frames
    }

    /// Announces a budget that already holds.
    pub(super) fn set_budget(&self, budget: Budget) {
        let mut ledger = self.ledger.lock();
        ledger.budget = budget;
        ledger.limit = budget.frames;
        self.chores.notify_one();
    }

    pub(super) fn restart_peak(&self) {
        let mut ledger = self.ledger.lock();
        ledger.peak = ledger.resident;
    }

    pub(super) fn set_pace(&self, pace: usize) {
        self.ledger.lock().budget.pace = pace;
    }

    pub(super) fn bounce_lent(&self, frames: usize) {
        self.ledger.lock().add_resident(frames);
    }

    pub(super) fn bounce_returned(&self, frames: usize) {
        let mut ledger = self.ledger.lock();
        ledger.resident = ledger.resident.saturating_sub(frames);
    }

    /// The number of frames by the kernel's account, less those of public pages.
    pub(super) fn count_frames(&self) -> io::Result<usize> {
        let mappings = self.mover.mappings().into_iter();
        let all: usize = mappings
            .map(Mapping::count_present)
            .sum::<io::Result<_>>()?;
        Ok(all.saturating_sub(self.count_public()))
    }

    pub(super) fn holder(&self) -> &Holder {
        self.mover.holder()
    }

    /// For an unlock: has the frames held that are there already. No page is Clear.
    pub(super) fn hold_again(&self, bounce: &Mapping) -> io::Result<()> {
        let mappings = self.mover.mappings().into_iter().chain([bounce]);
        let mut spare = mappings.filter(|&it| !std::ptr::eq(it, self.mover.own_view()));
        spare.try_for_each(|mapping| self.holder().hold_again(mapping))
    }

    /// Lets the kernel have the frames that the pool has given back, if the holder still keeps many.
    pub(super) fn renew_holds(&self, bounce: &Mapping) {
        let holder = self.holder();
        if !holder.needs_renewal(self.usage().frames) {
            return;
        }
        let still = self.moves.hold();
        if still.mode == Mode::Open {
            holder.renew(|| {
                let protected = self.protected.lock();
                for mapping in self.mover.mappings().into_iter().chain([bounce]) {
                    let has_pages = std::ptr::eq(mapping, self.mover.own_view());
                    holder.hold_present_if(mapping, |at| !(has_pages && protected.contains(at)));
                }
            });
        }
    }

    /// For another process of this address space, once every thread of this one has ended.
    pub(super) fn wipe_in_place(&self) {
        self.mover.wipe_in_place();
    }

    /// Wipes and frees the frames in the slots, and those of `clear`, which are all the others.
    /// Nobody may be inside the gate.
    pub(super) fn wipe(&self, clear: &[usize]) -> io::Result<()> {
        // The public pages come last, since they may be many.
        self.close(|mover| {
            mover
                .wipe(clear)
                .and_then(|()| mover.wipe(&self.public_pages()))
        })
    }

    /// Wipes every frame that the kernel knows of, whoever holds it.
    pub(super) fn sweep(&self) -> io::Result<()> {
        self.close(|mover| mover.sweep())
    }

    /// Also ends the evictor.
    fn close(&self, wipe: impl FnOnce(&dyn Mover) -> io::Result<()>) -> io::Result<()> {
        self.moves.shut(LONGEST_MOVE);
        let wiped = wipe(&*self.mover);
        *self.protected.lock() = Protected::none_of(self.mapping().all().end);
        let mut ledger = self.ledger.lock();
        (ledger.closed, ledger.frames, ledger.resident) = (true, 0, 0);
        self.chores.notify_one();
        wiped
    }
}

/// Unmapped pages, each with a frame that only this holder can reach. Dropping it wipes and frees
/// the frames, and only then unlocks the pages.
pub(super) struct Frames<'a> {
    pool: &'a Pool,
    run: Range<usize>,
    pages: Batch<Unmapped<'a>>,
    /// Taking these crossed the low watermark.
    running_low: bool,
}

impl<'a> Frames<'a> {
    /// Wipes and frees the frames, and keeps the pages locked.
    pub(super) fn into_pages(mut self) -> Batch<Unmapped<'a>> {
        std::mem::take(&mut self.pages)
    }

    pub(super) fn len(&self) -> usize {
        self.run.len()
    }

    pub(super) fn for_each(
        &mut self,
        mut visit: impl FnMut(&mut Unmapped<'_>, &mut [u8]) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let mut pairs = self.pages.iter_mut().zip(self.run.clone());
        pairs.try_for_each(|(page, slot)| visit(page, &mut self.pool.mover.frame(slot)))
    }

    /// Takes the pages out of Crypt, maps the frames, and wakes whoever waits for them.
    pub(super) fn map(mut self, crypt: &Crypt) -> Result<(), Fatal> {
        let (pool, enter) = (self.pool, |page| crypt.enter_clear(page));
        let _moving = pool.begin_move()?;
        let pages: Batch<Mapped<'_>> = self.pages.drain(..).map(enter).collect();
        let result = pool.mover.map(self.run.clone(), pages[0].number());
        let moved = result.as_ref().map_or_else(|p| p.moved, |()| self.len());
        let vacated = self.run.start..self.run.start + moved;
        self.run.start = vacated.end;
        pool.ledger.lock().empty.insert(vacated);
        if self.running_low {
            // Only now, so that on a busy core the fault is answered first.
            pool.chores.notify_one();
        }
        drop(self);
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

/// A run of empty slots, for frames that are taken out of the mapping.
pub(super) struct Vacancy<'a> {
    pool: &'a Pool,
    run: Range<usize>,
}

impl<'a> Vacancy<'a> {
    pub(super) fn len(&self) -> usize {
        self.run.len()
    }

    /// Unmaps `pages` from every user, KVM included, and keeps their frames. Those that the kernel
    /// has pinned go to `pinned`.
    pub(super) fn fill(
        mut self,
        pages: Batch<Mapped<'a>>,
        pinned: impl FnMut(Mapped<'a>),
    ) -> Result<Frames<'a>, Fatal> {
        assert!(pages.len() <= self.len());
        let pool = self.pool;
        let _moving = pool.begin_move()?;
        let mut frames = Frames {
            pool,
            run: self.run.start..self.run.start,
            pages: Batch::new(),
            running_low: false,
        };
        let unmap = |pages: Range<usize>| {
            let count = pages.len();
            let result = pool.mover.unmap(pages, self.run.start);
            self.run.start += result.as_ref().map_or_else(|p| p.moved, |()| count);
            frames.run.end = self.run.start;
            result
        };
        unmap_all(pages, &mut frames.pages, unmap, pinned)
            .map_err(Fatal::during("unmap a page"))?;
        Ok(frames)
    }
}

impl Drop for Vacancy<'_> {
    fn drop(&mut self) {
        self.pool.ledger.lock().empty.insert(self.run.clone());
    }
}
