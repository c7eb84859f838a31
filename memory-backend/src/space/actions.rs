//! What an operator can do to a space.

use std::io;

use super::frames::{Pulled, Unmapped};
use super::pager::Space;
use super::pages::Batch;
use crate::policy::budget::Budget;
use crate::sys::registers;
use crate::units::MAX_RUN;
use crate::{ActionError, Fatal, PAGE_SIZE, ResizeError};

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

    /// Returns once the new bound holds. [`Stats::peak`](crate::Stats::peak) then starts again.
    pub fn resize(&mut self, pages: usize) -> Result<Result<(), ResizeError>, Fatal> {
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
        self.stats.peak = self.pages.resident();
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
