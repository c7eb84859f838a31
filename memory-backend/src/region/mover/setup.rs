//! Chooses a mover, and keeps its frames from swap.

use std::io;
use std::sync::Arc;

use super::{Mover, SLOTS, memfd, moving};
use crate::crypt::keys::vault_pages;
use crate::policy::budget::BOUNCE_FRAMES;
use crate::sys::{holder::Holder, mapping::Mapping, uffd::Uffd};
use crate::units::MAX_RUN;
use crate::{KeyRoot, PAGE_SIZE, Paging, SetupError, sys};

/// Room in the memlock limit for the parts of stacks on which the cipher runs, and for a
/// lock's [`Secret`](crate::Secret)s.
const LOCKED_STACK_BYTES: usize = 2 << 20;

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
