//! Keeps pages in Clear, and lets them go.

use super::kept::Keep;
use super::pager::Space;
use super::paging::{Fate, Stuck};
use crate::sys::foreign::thread_lives;
use crate::{Fatal, PAGE_SIZE};

impl Space {
    /// Keeps the page at `address` in Clear, until `thread` has ended or else for ever. It is for
    /// what the kernel reads or writes without waiting for a pager. Returns false if too many are
    /// kept just now.
    pub fn keep(&mut self, address: usize, thread: Option<usize>) -> Result<bool, Fatal> {
        self.keep_within(self.pages.budget().frames / 8, address, thread)
    }

    /// The same, for a thread that may yet wait for others. It leaves room for those.
    pub fn keep_early(&mut self, address: usize, thread: usize) -> Result<bool, Fatal> {
        self.keep_within(self.pages.budget().frames / 16, address, Some(thread))
    }

    fn keep_within(
        &mut self,
        most: usize,
        address: usize,
        thread: Option<usize>,
    ) -> Result<bool, Fatal> {
        self.release_kept();
        if self.kept.0.len() >= most {
            return Ok(false);
        } else if self.regions.get(address / PAGE_SIZE).is_some() {
            self.hold(address, thread, false)?;
        }
        Ok(true)
    }

    fn hold(&mut self, address: usize, thread: Option<usize>, was_away: bool) -> Result<(), Fatal> {
        let page = address / PAGE_SIZE;
        if !self.pages.table.get(page).in_clear {
            self.bring_in(page..page + 1, true)?;
        }
        self.kept.0.push(Keep {
            address,
            thread,
            was_away,
        });
        Ok(())
    }

    /// After all of Clear has been sealed.
    pub(super) fn bring_back_kept(&mut self) -> Result<(), Fatal> {
        let mut kept = std::mem::take(&mut self.kept.0).into_iter();
        kept.try_for_each(|keep| self.hold(keep.address, keep.thread, true))
    }

    pub(super) fn release_kept(&mut self) {
        self.kept.0.retain(|keep| {
            let Some(ended) = keep.thread.filter(|&thread| !thread_lives(thread)) else {
                return true;
            };
            let page = keep.address / PAGE_SIZE;
            if keep.was_away && self.pages.table.get(page).in_clear && self.frames.is_writable(page)
            {
                self.program.clear_thread_id(keep.address, ended);
            }
            false
        });
    }

    /// `pages` rise, and are in Clear.
    pub(super) fn seal_unless_kept(&mut self, mut pages: Vec<usize>) -> Result<Stuck, Fatal> {
        self.release_kept();
        pages.retain(|&page| !self.kept.has(page));
        self.take_out(&pages, Fate::Seal)
    }
}
