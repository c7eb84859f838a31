//! Brings a space's pages into Clear, and takes them out.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::Space;
use super::frames::{PINNED_FOR_GOOD, Pulled};
use super::store::Slots;
use super::table::Entry;
use crate::policy::budget::Budget;
use crate::sys::foreign::thread_lives;
use crate::units::MAX_RUN;
use crate::{Fatal, PAGE_SIZE, ResizeError};

type Pages = ArrayVec<usize, MAX_RUN>;

/// What happens to the contents of pages that leave Clear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Seal,
    Destroy,
}

fn runs(pages: &[usize]) -> impl Iterator<Item = Range<usize>> {
    let runs = pages.chunk_by(|page, next| page + 1 == *next);
    runs.map(|run| run[0]..run[0] + run.len())
}

impl Space {
    pub(super) fn fault(&mut self, page: usize) -> Result<(), Fatal> {
        if !self.regions.contains_key(&page) {
            self.adopt_stray(page);
        }
        let index = self.index(page);
        if self.table.get(page).in_clear {
            if self.has_frame(page) {
                return self.wake(page);
            }
            // The program has dropped it by a system call of its own.
            self.policy.lists.remove(index);
            self.table.set(page, Entry::default());
        }
        let plan = self.policy.plan(index);
        let guesses = plan.successors.iter().map(|&index| self.table.page(index));
        let mut guesses: Pages = guesses.filter(|&page| self.may_guess(page)).collect();
        guesses.sort_unstable();
        let ahead = (page + 1..page + plan.run).take_while(|&next| self.may_guess(next));
        let own = page..page + 1 + ahead.count();
        // The fault's own run comes last: once awake, its thread would fault on the guesses.
        runs(&guesses).try_for_each(|run| self.bring_in(run, false))?;
        self.bring_in(own, true)
    }

    /// The kernel reports only ranges that were registered, so one of them has grown: the main
    /// stack by itself, or another by a system call of the program's own.
    fn adopt_stray(&mut self, page: usize) {
        let (end, traits) = match self.regions.overlapping(page..usize::MAX).next() {
            Some((stack, traits)) if traits.grows_down => (stack.start, *traits),
            _ => (page + 1, super::Traits::default()),
        };
        self.regions.insert(page..end, traits);
    }

    fn may_guess(&self, page: usize) -> bool {
        self.regions
            .get(&page)
            .is_some_and(|traits| !traits.is_plugin)
            && !self.table.get(page).in_clear
    }

    pub(super) fn has_frame(&self, page: usize) -> bool {
        let mut has_frame = false;
        // It fails if nothing is mapped there.
        let _ = (self.program.at(page..page + 1)).for_each_present(|_| has_frame = true);
        has_frame
    }

    fn wake(&self, page: usize) -> Result<(), Fatal> {
        (self.frames.uffd.wake(&self.program.at(page..page + 1), 0))
            .map_err(Fatal::during("wake a thread"))
    }

    /// Brings in the start of `run`, as far as there are frames. A thread may await its first page.
    pub(super) fn bring_in(&mut self, run: Range<usize>, is_awaited: bool) -> Result<(), Fatal> {
        let count = self.make_room(run.len(), is_awaited)?.min(run.len());
        let run = run.start..run.start + count;
        let slots: Slots = run.clone().map(|page| self.table.get(page).slot).collect();
        self.stats.peak = self.stats.peak.max(self.policy.lists.len() + count);
        self.store.open(&slots, self.frames.top(count)?)?;
        for (page, &slot) in run.clone().zip(&slots) {
            self.table.set(
                page,
                Entry {
                    slot,
                    ..Entry::CLEAR
                },
            );
        }
        let worth = |nth: usize| slots[nth].is_some() || (is_awaited && nth == 0);
        let mapped = self.frames.push(run.clone(), worth)?;
        for (nth, (page, slot)) in run.clone().zip(slots).enumerate() {
            if nth >= mapped {
                self.table.set(page, Entry::sealed(slot));
                continue;
            }
            self.table.set(page, Entry::CLEAR);
            slot.into_iter().for_each(|slot| self.store.free(slot));
            let index = self.index(page);
            if is_awaited && nth == 0 {
                self.stats.faults += 1;
                self.policy.lists.faulted(index);
            } else {
                self.stats.prefetched += 1;
                self.policy.lists.prefetched(index);
            }
        }
        if is_awaited && mapped == 0 {
            // Its mapping has gone, which the thread finds out when it tries again.
            self.wake(run.start)?;
        }
        Ok(())
    }

    /// How many more pages fit in Clear.
    fn room(&self) -> usize {
        (self.policy.lists.budget.frames).saturating_sub(self.policy.lists.len())
    }

    /// Returns the room, which is less than `wanted` only if pages are pinned.
    fn make_room(&mut self, wanted: usize, must_have_one: bool) -> Result<usize, Fatal> {
        let mut stuck_since = None;
        while self.room() < wanted {
            if self.evict(wanted.max(self.policy.lists.budget.pace))? > 0 {
                continue;
            } else if self.room() > 0 || !must_have_one {
                break;
            } else if stuck_since.get_or_insert_with(Instant::now).elapsed() > PINNED_FOR_GOOD {
                return Err(Fatal::Pinned);
            }
            sleep(Duration::from_micros(100));
        }
        Ok(self.room())
    }

    /// Frees frames for the next fault, while the last one's thread runs.
    pub(super) fn top_up(&mut self) -> Result<(), Fatal> {
        let pace = self.policy.lists.budget.pace;
        if self.room() < pace {
            self.evict(pace)?;
        }
        Ok(())
    }

    /// Seals up to `count` of the policy's victims, and returns how many left.
    fn evict(&mut self, count: usize) -> Result<usize, Fatal> {
        self.release_kept();
        let (mut victims, table, kept) = (Pages::new(), &self.table, &self.kept);
        self.policy.lists.evict(count, |index| {
            let page = table.page(index);
            kept.iter().all(|&(other, _)| other != page) && victims.try_push(page).is_ok()
        });
        victims.sort_unstable();
        self.take_out(&victims, Fate::Seal)
    }

    pub(super) fn release_kept(&mut self) {
        (self.kept).retain(|(_, thread)| thread.is_none_or(thread_lives));
    }

    /// Takes `pages`, which rise and are in Clear, out of it. Returns how many left: one that is
    /// pinned cannot be sealed.
    pub(super) fn take_out(&mut self, pages: &[usize], fate: Fate) -> Result<usize, Fatal> {
        let mut left = 0;
        for batch in pages.chunks(MAX_RUN) {
            let mut outcomes = ArrayVec::<_, MAX_RUN>::new();
            for run in runs(batch) {
                (self.frames).pull(run, |page, outcome| outcomes.push((page, outcome)))?;
            }
            let mut slots = match fate {
                Fate::Seal => self.store.seal(self.frames.pulled())?.into_iter(),
                Fate::Destroy => Slots::new().into_iter(),
            };
            for (page, outcome) in outcomes {
                let index = self.index(page);
                let slot = match (outcome, fate) {
                    (Pulled::Pinned, Fate::Seal) => {
                        self.policy.lists.spared(index);
                        continue;
                    }
                    (Pulled::Pinned, Fate::Destroy) => {
                        self.destroy_in_place(page).map(|()| None)?
                    }
                    (Pulled::Absent, _) => None,
                    (Pulled::Taken, _) => slots.next().flatten(),
                };
                self.policy.lists.remove(index);
                self.table.set(page, Entry::sealed(slot));
                self.stats.evictions += u64::from(fate == Fate::Seal);
                left += 1;
            }
            self.frames.recycle(self.room())?;
        }
        Ok(left)
    }

    fn destroy_in_place(&self, page: usize) -> Result<(), Fatal> {
        let mapping = self.program.at(page..page + 1);
        mapping.wipe(0..1);
        mapping.release(0..1).map_err(Fatal::during("drop a page"))
    }

    /// Those of `pages` that are in Clear, in rising order.
    pub(super) fn clear_in(&self, pages: Range<usize>) -> Vec<usize> {
        let entries = self.table.in_use(pages).into_iter();
        (entries.filter_map(|(page, entry)| entry.in_clear.then_some(page))).collect()
    }

    /// Empties Clear, but for the pages that are pinned or must be kept.
    pub fn seal(&mut self) -> Result<(), Fatal> {
        self.release_kept();
        let clear = self.policy.lists.pages().into_iter();
        let mut clear: Vec<_> = clear.map(|index| self.table.page(index)).collect();
        clear.retain(|page| self.kept.iter().all(|(kept, _)| kept != page));
        clear.sort_unstable();
        self.take_out(&clear, Fate::Seal).map(drop)
    }

    /// Returns once the new bound holds. [`Stats::peak`](crate::Stats::peak) then starts again.
    pub fn resize(&mut self, pages: usize) -> Result<Result<(), ResizeError>, Fatal> {
        let before = self.policy.lists.budget;
        let wanted = match Budget::for_a_process(pages) {
            Ok(budget) => budget,
            Err(error) => return Ok(Err(error)),
        };
        self.policy.lists.budget = wanted;
        while self.policy.lists.len() > wanted.frames && self.evict(MAX_RUN)? > 0 {}
        if self.policy.lists.len() > wanted.frames {
            self.seal()?;
        }
        if self.policy.lists.len() > wanted.frames {
            self.policy.lists.budget = before;
            return Ok(Err(ResizeError::Pinned));
        }
        self.stats.peak = self.policy.lists.len();
        self.frames.recycle(self.room()).map(Ok)
    }

    /// Keeps the page at `address` in Clear, until `thread` has ended or else for ever. It is for
    /// what the kernel reads or writes without waiting for a pager. Returns false if too many are
    /// kept just now.
    pub fn keep(&mut self, address: usize, thread: Option<usize>) -> Result<bool, Fatal> {
        let page = address / PAGE_SIZE;
        self.release_kept();
        if self.kept.len() >= self.policy.lists.budget.frames / 8 {
            return Ok(false);
        } else if self.regions.contains_key(&page) {
            self.kept.push((page, thread));
            if !self.table.get(page).in_clear {
                self.bring_in(page..page + 1, true)?;
            }
        }
        Ok(true)
    }

    /// Destroys the keys and Clear. Whoever touches a page afterwards waits for ever.
    ///
    /// It also works for another task of this address space, once the pager has been killed at
    /// any instruction: it takes no lock, allocates nothing and trusts no count.
    pub fn wipe(&mut self) {
        // Whatever fails, the rest must still be tried, and there is nobody left to tell.
        let _ = self.frames.sweep();
        let mut exposed = self.table.exposed().peekable();
        while let Some(first) = exposed.next() {
            let (mut run, mut pinned) = (first..first + 1, Pages::new());
            while run.len() < MAX_RUN && exposed.next_if_eq(&run.end).is_some() {
                run.end += 1;
            }
            let _ = self.frames.pull(run, |page, outcome| {
                pinned.extend((outcome == Pulled::Pinned).then_some(page));
            });
            let _ = self.frames.recycle(0);
            (pinned.into_iter()).for_each(|page| drop(self.destroy_in_place(page)));
        }
        let _ = self.frames.sweep();
        self.store.destroy_keys();
    }
}
