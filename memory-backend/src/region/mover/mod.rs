//! How frames enter and leave the mapping: all that differs between old and new kernels.
//!
//! A frame outside the mapping is named by the pool's *slot* that holds it. The pool decides how
//! many there are, and lends each slot to one holder at a time.

mod memfd;
mod moving;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::crypt::keys::vault_pages;
use crate::policy::budget::BOUNCE_FRAMES;
use crate::sys::holder::Holder;
use crate::sys::lender::Lent;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::{Partial, Uffd};
use crate::units::MAX_RUN;
use crate::{KeyRoot, PAGE_SIZE, Paging, SetupError, sys};

pub(crate) const SLOTS: usize = 16 * MAX_RUN;
/// Room in the memlock limit for the parts of stacks on which the cipher runs, and for a
/// lock's [`Secret`](crate::Secret)s.
const LOCKED_STACK_BYTES: usize = 2 << 20;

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

/// A mover for `pages` pages, and whether its frames are kept out of swap.
pub(crate) fn new(
    uffd: &Arc<Uffd>,
    root: &KeyRoot,
    pages: usize,
    bounce: &Mapping,
) -> Result<(Box<dyn Mover>, bool), SetupError> {
    let holder = match (root, uffd.paging) {
        (KeyRoot::Cpu, _) => Holder::module()?,
        (_, Paging::Move) => Holder::pipes(),
        // Each fault takes a new frame, and a pipe cannot let go of just one.
        (_, Paging::Memfd) => Holder::Nobody,
    };
    let uffd = Arc::clone(uffd);
    let mover: io::Result<Box<dyn Mover>> = match uffd.paging {
        Paging::Move => moving::Moving::new(uffd, holder, pages).map(|it| Box::new(it) as _),
        Paging::Memfd => memfd::Memfd::new(uffd, holder, pages).map(|it| Box::new(it) as _),
    };
    let mover = mover.map_err(SetupError::during("map memory"))?;
    let is_unswappable = keep_from_swap(&*mover, bounce)?;
    (mover.holder().populate(bounce, bounce.all()))
        .map_err(SetupError::during("hold the bounce frames"))?;
    Ok((mover, is_unswappable))
}

/// The memlock limit, in bytes, that a memory of `size` bytes needs. The kernel charges the whole
/// mapping, although only Clear ever has frames.
pub fn memlock_needed(size: usize) -> usize {
    let extra_pages = SLOTS + MAX_RUN + BOUNCE_FRAMES + vault_pages(size / PAGE_SIZE);
    size.saturating_add(extra_pages * PAGE_SIZE + LOCKED_STACK_BYTES)
}

/// Returns false if locking is denied and there is no swap.
fn keep_from_swap(mover: &dyn Mover, bounce: &Mapping) -> Result<bool, SetupError> {
    // Locking and dropping this shows that the limit has room for the stacks too.
    let stacks = Mapping::anonymous(LOCKED_STACK_BYTES / PAGE_SIZE)
        .map_err(SetupError::during("map memory"))?;
    let mut all = [bounce]
        .into_iter()
        .chain(mover.mappings())
        .chain([&stacks]);
    if all.all(|mapping| mapping.lock().is_ok()) {
        return Ok(true);
    }
    if sys::has_swap() {
        let needed_kib = memlock_needed(mover.mapping().len()).div_ceil(1024);
        return Err(SetupError::Memlock { needed_kib });
    }
    // Frames move only between mappings that are both locked or both not.
    for mapping in mover.mappings() {
        mapping
            .unlock()
            .map_err(SetupError::during("unlock memory"))?;
    }
    Ok(false)
}
