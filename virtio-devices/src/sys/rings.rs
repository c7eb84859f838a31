//! The view of the guest's RAM through which rings are read.

use std::sync::Arc;

use memory_backend::Memory;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

/// A part of the memory, and where the guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The guest-physical address of its start.
    pub address: u64,
    /// Its start in the memory.
    pub offset: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// A view, and the memory that it borrows from.
#[derive(Clone)]
pub(crate) struct Rings {
    view: GuestMemoryMmap,
    memory: Arc<dyn Memory>,
}

impl Rings {
    pub(crate) fn new(memory: Arc<dyn Memory>, regions: &[Region]) -> Self {
        let view = |region: &Region| {
            assert!(region.offset <= memory.size() && region.len <= memory.size() - region.offset);
            let start = memory.as_ptr().wrapping_add(region.offset);
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the range lies in `memory`, which is kept for as long as the view.
            let view = unsafe { MmapRegion::build_raw(start, region.len, protection, flags) };
            GuestRegionMmap::new(view.ok()?, GuestAddress(region.address))
        };
        let views: Option<Vec<_>> = regions.iter().map(view).collect();
        let rings = views.and_then(|views| GuestMemoryMmap::from_regions(views).ok());
        Self {
            view: rings.expect("regions are whole pages, in order"),
            memory,
        }
    }

    /// No clone of it may outlive `self`.
    pub(crate) fn view(&self) -> &GuestMemoryMmap {
        &self.view
    }

    pub(crate) fn memory(&self) -> &dyn Memory {
        &*self.memory
    }
}
