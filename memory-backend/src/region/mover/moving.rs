//! Linux 6.8 and later: the same frames circulate between the slots and the mapping, with
//! `UFFDIO_MOVE`. A slot is a page of a mapping of its own.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{Mover, SLOTS};
use crate::sys::holder::Holder;
use crate::sys::lender::{Lender, Lent};
use crate::sys::mapping::Mapping;
use crate::sys::uffd::{Partial, Uffd};
use crate::units::MAX_RUN;

/// Past the pool's slots: a wipe empties the mapping through these, whatever state the pool is in.
const DRAIN: Range<usize> = SLOTS..SLOTS + MAX_RUN;

pub(super) struct Moving {
    mapping: Mapping,
    slots: Lender,
    /// Never written: the source of new frames' contents.
    zeros: Mapping,
    holder: Holder,
    /// After the mappings, so that it closes last: without it they would read as zeros.
    uffd: Arc<Uffd>,
}

impl Moving {
    pub(super) fn new(uffd: Arc<Uffd>, holder: Holder, pages: usize) -> io::Result<Self> {
        let mover = Self {
            mapping: Mapping::for_plaintext(pages)?,
            slots: Lender::new(Mapping::for_plaintext(DRAIN.end)?),
            zeros: Mapping::anonymous(MAX_RUN)?,
            holder,
            uffd,
        };
        mover.uffd.register(&mover.mapping)?;
        mover.uffd.register(&mover.slots)?;
        Ok(mover)
    }

    /// Unmaps first, so that a running guest stops instead of computing on zeros.
    fn wipe_page(&self, page: usize, drained: &mut usize) {
        let slot = DRAIN.start + *drained % DRAIN.len();
        *drained += 1;
        if slot == DRAIN.start {
            // If this fails so do the next moves, and those pages are wiped in place.
            let _ = self.slots.release(DRAIN);
        }
        match self.unmap(page..page + 1, slot) {
            Ok(()) => self.slots.wipe(slot..slot + 1),
            Err(partial) if partial.error.raw_os_error() == Some(libc::ENOENT) => {}
            Err(_) => {
                // A write to a public page would wait for ever. Where this fails there is none.
                let _ = self.unprotect(page..page + 1);
                self.mapping.wipe(page..page + 1);
            }
        }
    }
}

impl Mover for Moving {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn mappings(&self) -> Vec<&Mapping> {
        vec![&self.slots, &self.mapping]
    }

    fn holder(&self) -> &Holder {
        &self.holder
    }

    fn stock(&self, slots: Range<usize>) -> io::Result<()> {
        self.uffd
            .copy((&self.zeros, 0), (&self.slots, slots.clone()))?;
        self.holder.hold(&self.slots, slots)
    }

    fn assign(&self, _: Range<usize>, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn frame(&self, slot: usize) -> Lent<'_> {
        self.slots.lend(slot..slot + 1)
    }

    fn map(&self, slots: Range<usize>, first: usize) -> Result<(), Partial> {
        self.uffd
            .move_frames((&self.slots, slots), (&self.mapping, first))
    }

    fn map_protected(&self, page: usize, bytes: &[u8]) -> io::Result<()> {
        self.uffd.copy_protected(bytes, &self.mapping, page)
    }

    fn unprotect(&self, pages: Range<usize>) -> io::Result<()> {
        self.uffd.unprotect(&self.mapping, pages)
    }

    fn map_again(&self, page: usize) -> io::Result<()> {
        self.uffd.wake(&self.mapping, page)
    }

    fn unmap(&self, pages: Range<usize>, first_slot: usize) -> Result<(), Partial> {
        self.uffd
            .move_frames((&self.mapping, pages), (&self.slots, first_slot))
    }

    fn recycle(&self, slots: Range<usize>) {
        self.slots.zero(slots);
    }

    fn flush(&self, slots: Range<usize>) {
        self.slots.flush(slots);
    }

    fn release(&self, slots: Range<usize>) -> io::Result<()> {
        self.slots.release(slots)
    }

    fn wipe(&self, clear: &[usize]) -> io::Result<()> {
        self.slots.wipe_present()?;
        self.slots.release(self.slots.all())?;
        let mut drained = 0;
        for &page in clear {
            self.wipe_page(page, &mut drained);
        }
        self.slots.release(DRAIN)
    }

    /// The slots keep their frames: a touch of one with none would wait for ever.
    fn sweep(&self) -> io::Result<()> {
        self.slots.wipe_present()?;
        let mut drained = 0;
        self.mapping
            .for_each_present(|page| self.wipe_page(page, &mut drained))?;
        self.slots.release(DRAIN)
    }

    fn wipe_in_place(&self) {
        let _ = (self.mapping.wipe_present(), self.slots.wipe_present());
    }
}
