//! Before Linux 6.8: a memfd, mapped once for its users and once for the pager.
//!
//! A page is opened and sealed through the pager's view, while the users' view lacks it and their
//! faults on it wait. Its frame cannot move, so a slot only stands for a page of the file, and a
//! frame is wiped and freed as soon as it is recycled. The pool thus counts more frames than exist.
//!
//! This way cannot see that the kernel has pinned a page, so a write through a pin would be lost.
//! Nothing in the VMM pins a guest's pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Mover, SLOTS};
use crate::policy::runs_of;
use crate::sys::file::{memfd, punch_hole};
use crate::sys::holder::Holder;
use crate::sys::lender::{Lender, Lent};
use crate::sys::mapping::Mapping;
use crate::sys::uffd::{Partial, Uffd};

const NO_PAGE: usize = usize::MAX;

pub(super) struct Memfd {
    mapping: Mapping,
    /// The pager's. Each frame stays mapped here, which is what locks it against swap.
    view: Lender,
    /// Absent if the limit on the size of files is below the memory's.
    file: Option<File>,
    /// The page that each slot stands for.
    pages: Box<[AtomicUsize]>,
    holder: Holder,
    /// After the mappings, so that it closes last: without it they would read as zeros.
    uffd: Arc<Uffd>,
}

impl Memfd {
    pub(super) fn new(uffd: Arc<Uffd>, holder: Holder, pages: usize) -> io::Result<Self> {
        let file = match memfd(pages) {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => None,
            file => Some(file?),
        };
        let mapping = match &file {
            Some(file) => Mapping::shared_plaintext(file, pages)?,
            None => Mapping::shared_anonymous(pages)?,
        };
        let view = Lender::new(mapping.second_view()?);
        uffd.register(&mapping)?;
        Ok(Self {
            mapping,
            view,
            file,
            pages: (0..SLOTS).map(|_| NO_PAGE.into()).collect(),
            holder,
            uffd,
        })
    }

    fn bind(&self, slots: Range<usize>, first: usize) {
        for (slot, page) in slots.zip(first..) {
            self.pages[slot].store(page, Relaxed);
        }
    }

    fn free(&self, pages: Range<usize>) -> io::Result<()> {
        self.view.wipe(pages.clone());
        self.punch(pages)
    }

    fn punch(&self, pages: Range<usize>) -> io::Result<()> {
        match &self.file {
            Some(file) => punch_hole(file, pages),
            // The pager's view refuses this, being locked.
            None => self.mapping.advise(pages, libc::MADV_REMOVE),
        }
    }
}

impl Mover for Memfd {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn own_view(&self) -> &Mapping {
        &self.view
    }

    fn mappings(&self) -> Vec<&Mapping> {
        vec![&self.view]
    }

    fn holder(&self) -> &Holder {
        &self.holder
    }

    fn stock(&self, _: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    fn assign(&self, slots: Range<usize>, first: usize) -> io::Result<()> {
        self.bind(slots.clone(), first);
        self.holder.populate(&self.view, first..first + slots.len())
    }

    fn frame(&self, slot: usize) -> Lent<'_> {
        let page = self.pages[slot].load(Relaxed);
        self.view.lend(page..page + 1)
    }

    fn map(&self, slots: Range<usize>, first: usize) -> Result<(), Partial> {
        let result = self.uffd.resume(&self.mapping, first..first + slots.len());
        let mapped = result.as_ref().map_or_else(|p| p.moved, |()| slots.len());
        for slot in slots.take(mapped) {
            self.pages[slot].store(NO_PAGE, Relaxed);
        }
        result
    }

    fn map_protected(&self, page: usize, bytes: &[u8]) -> io::Result<()> {
        self.uffd.copy_protected(bytes, &self.mapping, page)?;
        self.view.advise(page..page + 1, libc::MADV_POPULATE_READ)
    }

    fn unprotect(&self, pages: Range<usize>) -> io::Result<()> {
        self.uffd.unprotect(&self.mapping, pages)
    }

    /// The kernel may have dropped the users' entry for a frame that it has kept.
    fn map_again(&self, page: usize) -> io::Result<()> {
        match self.uffd.resume(&self.mapping, page..page + 1) {
            Err(partial) if partial.error.raw_os_error() == Some(libc::EEXIST) => {
                self.uffd.wake(&self.mapping, page)
            }
            result => result.map_err(|partial| partial.error),
        }
    }

    fn unmap(&self, pages: Range<usize>, first_slot: usize) -> Result<(), Partial> {
        let released = self.mapping.release(pages.clone());
        released.map_err(|error| Partial { moved: 0, error })?;
        self.bind(first_slot..first_slot + pages.len(), pages.start);
        Ok(())
    }

    fn recycle(&self, slots: Range<usize>) {
        let pages = slots.map(|slot| self.pages[slot].swap(NO_PAGE, Relaxed));
        let mut pages = pages.filter(|&page| page != NO_PAGE).peekable();
        while let Some(first) = pages.next() {
            let mut run = first..first + 1;
            while pages.next_if_eq(&run.end).is_some() {
                run.end += 1;
            }
            // If the kernel keeps the frames they hold zeros, as a hole would.
            let _ = self.free(run);
        }
    }

    fn flush(&self, _: Range<usize>) {}

    fn release(&self, _: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    fn wipe(&self, clear: &[usize]) -> io::Result<()> {
        self.recycle(0..SLOTS);
        for run in runs_of(clear) {
            self.mapping.release(run.clone())?;
            self.free(run)?;
        }
        Ok(())
    }

    fn sweep(&self) -> io::Result<()> {
        self.mapping.release(self.mapping.all())?;
        self.view.wipe_present()?;
        self.punch(self.view.all())
    }
}
