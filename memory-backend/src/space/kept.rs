//! Pages that stay in Clear, for what the kernel reads or writes without waiting for a pager.

use std::ops::Range;

use crate::PAGE_SIZE;

pub(super) struct Keep {
    pub(super) address: usize,
    /// The thread whose id lies there. Its end releases the page.
    pub(super) thread: Option<usize>,
    /// A lock has sealed the page for a while, so the kernel may have failed to clear the id.
    pub(super) was_away: bool,
}

#[derive(Default)]
pub(super) struct Kept(pub(super) Vec<Keep>);

impl Kept {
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
