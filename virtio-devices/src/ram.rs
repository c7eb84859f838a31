//! Guest-physical addresses over a [`Memory`].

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

/// A guest's RAM, as devices see it.
#[derive(Clone)]
pub struct GuestRam {
    /// For rings only. It borrows from `memory`, so no copy of it may leave this type.
    rings: GuestMemoryMmap,
    memory: Arc<dyn Memory>,
    regions: Vec<Region>,
}

impl GuestRam {
    /// Lays `regions`, in rising order, over `memory`.
    ///
    /// # Panics
    /// If the regions overlap, or are not whole pages of the memory.
    pub fn new(memory: Arc<dyn Memory>, regions: &[Region]) -> Self {
        let view = |region: &Region| {
            assert!(region.offset <= memory.size() && region.len <= memory.size() - region.offset);
            let start = memory.as_ptr().wrapping_add(region.offset);
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            #[allow(unsafe_code)]
            // SAFETY: the range lies in `memory`, which is kept for as long as the view.
            let view = unsafe { MmapRegion::build_raw(start, region.len, protection, flags) };
            GuestRegionMmap::new(view.ok()?, GuestAddress(region.address))
        };
        let views: Option<Vec<_>> = regions.iter().map(view).collect();
        let rings = views.and_then(|views| GuestMemoryMmap::from_regions(views).ok());
        Self {
            rings: rings.expect("regions are whole pages, in order"),
            memory,
            regions: regions.to_vec(),
        }
    }

    /// The memory itself.
    pub fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    /// The regions, in rising order.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub(crate) fn rings(&self) -> &GuestMemoryMmap {
        &self.rings
    }

    /// The offset in the memory of `len` bytes at `address`, if they are all RAM.
    pub(crate) fn offset(&self, address: u64, len: usize) -> Option<usize> {
        self.regions.iter().find_map(|region| {
            let start = usize::try_from(address.checked_sub(region.address)?).ok()?;
            (start.checked_add(len)? <= region.len).then(|| region.offset + start)
        })
    }
}
