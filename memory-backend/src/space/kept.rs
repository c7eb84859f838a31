//! Pages that stay in Clear, for what the kernel reads or writes without waiting for a pager.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::Space;
use super::paging::{Fate, Stuck};
use crate::sys::foreign::thread_lives;
use crate::{Fatal, PAGE_SIZE};

struct Keep {
    address: usize,
    /// The thread whose id lies there. Its end releases the page.
    thread: Option<usize>,
    /// A lock has sealed the page for a while, so the kernel may have failed to clear the id.
    was_away: bool,
}

#[derive(Default)]
pub(super) struct Kept(Vec<Keep>);

impl Kept {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has(&self, page: usize) -> bool {
        self.0.iter().any(|keep| keep.address / PAGE_SIZE == page)
    }

    pub(super) fn forget(&mut self, pages: &Range<usize>) {
        self.0
            .retain(|keep| !pages.contains(&(keep.address / PAGE_SIZE)));
    }

    pub(super) fn forget_threads(&mut self) {
        self.0.retain(|keep| keep.thread.is_none());
    }
}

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
            self.hold(Keep {
                address,
                thread,
                was_away: false,
            })?;
        }
        Ok(true)
    }

    fn hold(&mut self, keep: Keep) -> Result<(), Fatal> {
        let page = keep.address / PAGE_SIZE;
        if !self.pages.table.get(page).in_clear {
            self.bring_in(page..page + 1, true)?;
        }
        self.kept.0.push(keep);
        Ok(())
    }

    /// After all of Clear has been sealed.
    pub(super) fn bring_back_kept(&mut self) -> Result<(), Fatal> {
        let mut kept = std::mem::take(&mut self.kept.0).into_iter();
        kept.try_for_each(|keep| {
            self.hold(Keep {
                was_away: true,
                ..keep
            })
        })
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
