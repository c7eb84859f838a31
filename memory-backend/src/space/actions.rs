//! What an operator can do to a space.

use std::io;
use std::time::Duration;

use super::frames::{Pulled, Unmapped};
use super::pager::Space;
use super::pages::Batch;
use crate::policy::budget::{BOUNCE_FRAMES, Budget};
use crate::policy::range::Follower;
use crate::sys::registers;
use crate::units::MAX_RUN;
use crate::{ActionError, ClearRange, Fatal, PAGE_SIZE, ResizeError};

impl Space {
    /// Empties Clear, but for the pages that are pinned or must be kept. Returns false if pages that
    /// need not be kept are left.
    pub fn seal(&mut self) -> Result<bool, Fatal> {
        if self.is_locked() {
            return Ok(self.pages.resident() == 0);
        }
        self.wipe_unpinned()?;
        let stuck = self.seal_unless_kept(self.pages.clear())?;
        self.frames.flush();
        Ok(stuck.is_empty())
    }

    /// Gives Clear another size, or a range in which it follows the work. Returns once the new bound
    /// holds. [`Stats::peak`](crate::Stats::peak) then starts again.
    pub fn resize(
        &mut self,
        pages: impl Into<ClearRange>,
    ) -> Result<Result<(), ResizeError>, Fatal> {
        let range = pages.into();
        let outcome = match Budget::for_a_process(range.least()) {
            Ok(_) => self.take_size(range.nearest(self.pages.budget().pages))?,
            Err(error) => Err(error),
        };
        Ok(outcome.map(|()| {
            self.follower = Follower::new(range, self.born.elapsed());
            self.stats.peak = self.pages.resident();
        }))
    }

    /// After a fault that `took` so long.
    pub(super) fn grow_if_thrashing(&mut self, took: Duration) -> Result<(), Fatal> {
        let (budget, now) = (self.pages.budget(), self.born.elapsed());
        if self.follower.is_busy_after(took, now)
            && budget.is_filled_by(self.pages.resident())
            && !self.is_watching()
            && let Some(pages) = self.follower.grown(budget.pages, now)
        {
            return self.take_size(pages).map(drop);
        }
        Ok(())
    }

    /// A pin defeats it only for now.
    pub(super) fn shrink_if_calm(&mut self) -> Result<(), Fatal> {
        let (pages, now) = (self.pages.budget().pages, self.born.elapsed());
        // Only an eighth of Clear may be kept for threads.
        let used = (self.pages.resident() + BOUNCE_FRAMES).max(16 * self.kept.0.len());
        let smaller = self.follower.shrunk(pages, used, now);
        smaller.map_or(Ok(()), |pages| self.take_size(pages).map(drop))
    }

    fn take_size(&mut self, pages: usize) -> Result<Result<(), ResizeError>, Fatal> {
        let before = self.pages.budget();
        let wanted = match Budget::for_a_process(pages) {
            Ok(_) if self.is_locked() => return Ok(Err(ResizeError::Locked)),
            Ok(budget) => budget,
            Err(error) => return Ok(Err(error)),
        };
        self.pages.set_budget(wanted);
        if !self.shrink_to_budget()? {
            self.pages.set_budget(before);
            return Ok(Err(ResizeError::Pinned));
        }
        Ok(Ok(()))
    }

    /// Returns false if too many pages cannot leave.
    pub(super) fn shrink_to_budget(&mut self) -> Result<bool, Fatal> {
        let most = self.pages.budget().frames;
        while self.pages.resident() > most && self.evict(MAX_RUN)? > 0 {}
        if self.pages.resident() > most {
            self.seal()?;
        }
        self.frames.trim(self.pages.room());
        Ok(self.pages.resident() <= most)
    }

    /// Gives every section of Crypt a new key.
    pub fn rekey(&mut self) -> Result<Result<(), ActionError>, Fatal> {
        if self.is_locked() {
            return Ok(Err(ActionError::Locked));
        }
        self.store.rekey(self.frames.scratch().bytes()).map(Ok)
    }

    /// How many pages of a range, paged or not, are in RAM.
    pub fn count_present(&self, address: usize, len: usize) -> io::Result<usize> {
        let first = address / PAGE_SIZE;
        let mapping = self.program.at(first..first + len / PAGE_SIZE);
        mapping.count_present()
    }

    /// Destroys the keys and Clear. Whoever touches a page afterwards waits for ever.
    ///
    /// It also works for another task of this address space, once the pager has been killed at
    /// any instruction: it takes no lock, allocates nothing and trusts no count.
    pub fn wipe(&mut self) {
        // Whatever fails, the rest must still be tried, and there is nobody left to tell.
        let _ = self.frames.sweep();
        let mut exposed = self.pages.table.exposed().peekable();
        while let Some(first) = exposed.next() {
            let (mut run, mut pinned) = (first..first + 1, Batch::new());
            while run.len() < MAX_RUN && exposed.next_if_eq(&run.end).is_some() {
                run.end += 1;
            }
            let note = |page, outcome| pinned.extend((outcome == Pulled::Pinned).then_some(page));
            let _ = self.frames.outgoing(&self.headroom).pull(run, note);
            self.frames.trim(0);
            for page in pinned {
                let mapping = self.program.page(page);
                mapping.wipe(0..1);
                let _ = mapping.release(0..1);
            }
        }
        let _ = self.frames.sweep();
        self.store.destroy_keys();
        self.locked
            .iter_mut()
            .for_each(|locked| locked.sealed.wipe());
        self.late.wipe();
        registers::forget();
    }

    /// After a wipe, frees the root's place in a TPM. It may wait for that.
    pub fn unload_root(&self) {
        self.store.keys().for_each(|keys| keys.unload_root());
    }
}
