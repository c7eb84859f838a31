//! Brings a space's pages into Clear, and takes them out.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::frames::Pulled;
use super::pager::Space;
use super::pages::Reason;
use super::regions::Traits;
use super::store::Slots;
use super::table::Entry;
use crate::Fatal;
use crate::policy::runs_of;
use crate::units::{MAX_RUN, PinWatch};

/// What happens to the contents of pages that leave Clear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Seal,
    Destroy,
}

/// The pages that could not leave Clear, and why.
pub(super) type Stuck = Vec<(usize, Pulled)>;

impl Space {
    pub(super) fn fault(&mut self, page: usize) -> Result<(), Fatal> {
        if self.regions.get(page).is_none() {
            self.adopt_stray(page);
        }
        if self.pages.table.get(page).in_clear {
            if self.has_frame(page) {
                return self.wake(page);
            }
            // The program has dropped it by a system call of its own.
            self.pages.set_sealed(page, None);
        }
        if self.record_fault(page)? {
            return Ok(());
        }
        let may_guess = |page| self.regions.get(page).is_some_and(|it| !it.is_plugin);
        let mut runs = self.pages.plan(page, may_guess).into_iter();
        runs.try_for_each(|run| self.bring_in(run.pages, run.is_awaited))
    }

    /// The kernel reports only ranges that were registered, so one of them has grown: a stack by
    /// itself, or another by a system call of the program's own.
    fn adopt_stray(&mut self, page: usize) {
        let above = self.regions.parts(&(page..usize::MAX)).next();
        let (end, traits) = match above {
            Some((stack, traits))
                if traits.grows_down && self.program.is_mapped(&(page..stack.start)) =>
            {
                (stack.start, traits)
            }
            _ => (page + 1, Traits::default()),
        };
        self.regions.insert(page..end, traits);
    }

    pub(super) fn has_frame(&self, page: usize) -> bool {
        // It fails if nothing is mapped there.
        self.program.page(page).is_present(0).unwrap_or(false)
    }

    pub(super) fn wake(&self, page: usize) -> Result<(), Fatal> {
        let woken = self.frames.uffd.wake(&self.program.page(page), 0);
        woken.map_err(Fatal::during("wake a thread"))
    }

    /// Brings in the start of `run`, as far as there are frames. A thread may await its first page.
    pub(super) fn bring_in(&mut self, run: Range<usize>, is_awaited: bool) -> Result<(), Fatal> {
        let count = self.make_room(run.len(), is_awaited)?.min(run.len());
        let run = run.start..run.start + count;
        let slots = Slots::from_iter(run.clone().map(|page| self.pages.table.get(page).slot));
        self.stats.peak = self.stats.peak.max(self.pages.resident() + count);

        let mut frames = self.frames.incoming(count)?;
        self.store.open(&slots, frames.bytes())?;
        for (page, &slot) in run.clone().zip(&slots) {
            // A wipe must find the frame from the instant that it is mapped.
            self.pages.table.set(page, Entry::clear(slot));
        }
        let is_worth_a_copy = |nth: usize| slots[nth].is_some() || (is_awaited && nth == 0);
        let mut mapped = 0;
        for page in frames.map(run.start, is_worth_a_copy)? {
            let (reason, counter) = match is_awaited && mapped == 0 {
                true => (Reason::Fault, &mut self.stats.faults),
                false => (Reason::Guess, &mut self.stats.prefetched),
            };
            *counter += 1;
            mapped += 1;
            self.store.free(self.pages.arrive(page, reason));
        }
        for (page, &slot) in run.clone().zip(&slots).skip(mapped) {
            self.pages.set_sealed(page, slot);
        }
        if is_awaited && mapped == 0 {
            // Its mapping has gone, which the thread finds out when it tries again.
            self.wake(run.start)?;
        }
        Ok(())
    }

    /// Returns the room, which is less than `wanted` only if pages are pinned.
    fn make_room(&mut self, wanted: usize, must_have_one: bool) -> Result<usize, Fatal> {
        let mut watch = None;
        while self.pages.room() < wanted {
            if self.evict(wanted.max(self.pages.budget().pace))? > 0 {
                continue;
            } else if self.pages.room() > 0 || !must_have_one {
                break;
            } else if watch.get_or_insert_with(PinWatch::start).is_for_good() {
                return Err(Fatal::Pinned);
            }
            sleep(Duration::from_micros(100));
        }
        Ok(self.pages.room())
    }

    /// Frees frames for the next fault, while the last one's thread runs.
    pub(super) fn top_up(&mut self) -> Result<(), Fatal> {
        let pace = self.pages.budget().pace;
        if self.pages.room() < pace {
            self.evict(pace)?;
        }
        Ok(())
    }

    /// Seals up to `count` of the policy's victims, and returns how many left.
    pub(super) fn evict(&mut self, count: usize) -> Result<usize, Fatal> {
        self.release_kept();
        let victims = self.pages.victims(count, |page| !self.kept.has(page));
        Ok(victims.len() - self.take_out(&victims, Fate::Seal)?.len())
    }

    /// Takes `pages`, which rise and are in Clear, out of it.
    pub(super) fn take_out(&mut self, pages: &[usize], fate: Fate) -> Result<Stuck, Fatal> {
        let mut stuck = Stuck::new();
        for batch in pages.chunks(MAX_RUN) {
            let mut outcomes = ArrayVec::<_, MAX_RUN>::new();
            let mut frames = self.frames.outgoing(&self.headroom);
            for run in runs_of(batch) {
                frames.pull(run, |page, outcome| outcomes.push((page, outcome)))?;
            }
            let mut slots = Slots::new().into_iter();
            if fate == Fate::Seal {
                let room = self.headroom.lend(|| self.store.make_room(batch.len()));
                room.map_err(Fatal::Arena)?;
                slots = self.store.seal(frames)?.into_iter();
            } else {
                drop(frames);
            }

            for (page, outcome) in outcomes {
                match outcome {
                    Pulled::Taken => self.pages.set_sealed(page, slots.next().flatten()),
                    Pulled::Absent => self.pages.set_sealed(page, None),
                    Pulled::Pinned | Pulled::Refused(_) => {
                        self.pages.set_clear(page, Reason::Stuck);
                        stuck.push((page, outcome));
                        continue;
                    }
                }
                self.stats.evictions += u64::from(fate == Fate::Seal);
            }
            self.frames.trim(self.pages.room());
        }
        Ok(stuck)
    }
}
