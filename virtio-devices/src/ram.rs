//! Guest-physical addresses over a [`Memory`].

use std::ops::Range;
use std::sync::Arc;

use memory_backend::Memory;
use vm_memory::GuestMemoryMmap;

use crate::sys::{Region, Rings};

/// A guest's RAM, as devices see it.
#[derive(Clone)]
pub struct GuestRam {
    rings: Rings,
    regions: Vec<Region>,
    expects_packets: bool,
}

impl GuestRam {
    /// Lays `regions`, in rising order, over `memory`.
    ///
    /// # Panics
    /// If the regions overlap, or are not whole pages of the memory.
    pub fn new(memory: Arc<dyn Memory>, regions: &[Region]) -> Self {
        Self {
            rings: Rings::new(memory, regions),
            regions: regions.to_vec(),
            expects_packets: false,
        }
    }

    /// Lets the page that the next packet will start in enter Clear first. A guest reads every
    /// packet's headers at once, so that spares it a fault.
    pub fn expecting_packets(mut self) -> Self {
        self.expects_packets = true;
        self
    }

    pub(crate) fn expect_packet_in(&self, mut room: impl Iterator<Item = Range<usize>>) {
        let first = room.find(|range| !range.is_empty());
        if let Some(first) = first.filter(|_| self.expects_packets) {
            // After a lock or a wipe, the packet itself fails too.
            let _ = self.memory().prefetch(first.start);
        }
    }

    /// The memory itself.
    pub fn memory(&self) -> &dyn Memory {
        self.rings.memory()
    }

    /// The regions, in rising order.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub(crate) fn rings(&self) -> &GuestMemoryMmap {
        self.rings.view()
    }

    /// The offset in the memory of `len` bytes at `address`, if they are all RAM.
    pub(crate) fn offset(&self, address: u64, len: usize) -> Option<usize> {
        self.regions.iter().find_map(|region| {
            let start = usize::try_from(address.checked_sub(region.address)?).ok()?;
            (start.checked_add(len)? <= region.len).then(|| region.offset + start)
        })
    }
}
