//! How frames enter and leave the mapping: all that differs between old and new kernels.
//!
//! A frame outside the mapping is named by the pool's *slot* that holds it. The pool decides how
//! many there are, and lends each slot to one holder at a time.

mod memfd;
mod moving;
pub(crate) mod setup;

use std::io;
use std::ops::Range;

use crate::sys::holder::Holder;
use crate::sys::lender::Lent;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Partial;
use crate::units::MAX_RUN;

pub(crate) const SLOTS: usize = 16 * MAX_RUN;

pub(crate) trait Mover: Send + Sync {
    /// The addresses that users of the memory see.
    fn mapping(&self) -> &Mapping;

    /// The same pages, where a Clear one can be reached with no fault.
    fn own_view(&self) -> &Mapping {
        self.mapping()
    }

    /// The mappings that, between them, map each frame once.
    fn mappings(&self) -> Vec<&Mapping>;

    /// Who holds the frames. A frame is held before the pool has it.
    fn holder(&self) -> &Holder {
        static NOBODY: Holder = Holder::Nobody;
        &NOBODY
    }

    /// Gives empty `slots` new frames of zeros.
    fn stock(&self, slots: Range<usize>) -> io::Result<()>;

    /// Says that the zeroed frames of `slots` are for the page `first` and those after it.
    fn assign(&self, slots: Range<usize>, first: usize) -> io::Result<()>;

    /// The frame of a slot, once it has been assigned or unmapped.
    fn frame(&self, slot: usize) -> Lent<'_>;

    /// Maps the frames of `slots` at `first` and after, and wakes whoever waits for them.
    fn map(&self, slots: Range<usize>, first: usize) -> Result<(), Partial>;

    /// Gives the empty `page` a frame of its own with these `bytes`, and write protection.
    fn map_protected(&self, page: usize, bytes: &[u8]) -> io::Result<()>;

    /// Makes KVM drop its mappings of `pages`, and lifts any write protection that they have.
    fn unprotect(&self, pages: Range<usize>) -> io::Result<()>;

    /// Answers a fault on a page that is Clear already.
    fn map_again(&self, page: usize) -> io::Result<()>;

    /// Takes `pages` from every user, KVM included, into the empty slots from `first_slot` on.
    fn unmap(&self, pages: Range<usize>, first_slot: usize) -> Result<(), Partial>;

    /// Zeroes the frames of `slots`, for their next use.
    fn recycle(&self, slots: Range<usize>);

    /// Writes recycled frames from the caches to DRAM.
    fn flush(&self, slots: Range<usize>);

    /// Gives recycled and flushed frames back to the kernel, which empties their slots.
    fn release(&self, slots: Range<usize>) -> io::Result<()>;

    /// Wipes and frees the frames in the slots, and those of `clear`, which are all the others.
    fn wipe(&self, clear: &[usize]) -> io::Result<()>;

    /// Wipes every frame that the kernel knows of, whatever the tables say. Whoever still holds one
    /// can go on touching it with no fault.
    fn sweep(&self) -> io::Result<()>;

    /// The same, when no thread is left. It needs no descriptor, and allocates nothing.
    fn wipe_in_place(&self) {
        // There is nobody left to tell.
        let _ = self.own_view().wipe_present();
    }
}
