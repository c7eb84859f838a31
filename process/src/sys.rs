//! Divides an encrypted memory into blocks, each of which has one owner.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use memory_backend::{EncryptedMemory, Memory, PAGE_SIZE};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

pub struct Pool {
    memory: EncryptedMemory,
    /// Whatever is free holds zeros.
    ranges: Mutex<RangeAllocator<usize>>,
}

impl Pool {
    pub fn new(memory: EncryptedMemory) -> Self {
        let ranges = Mutex::new(RangeAllocator::new(0..memory.size()));
        Self { memory, ranges }
    }

    /// For its actions and counters. Its bytes are the blocks'.
    pub fn memory(&self) -> &EncryptedMemory {
        &self.memory
    }
}

/// Dropping it wipes it.
pub struct Block {
    pool: Arc<Pool>,
    range: Range<usize>,
}

impl Block {
    pub fn new(pool: &Arc<Pool>, size: usize) -> Option<Self> {
        let size = Some(size).filter(|&size| size <= pool.memory.size())?;
        let (pool, range) = (pool.clone(), pool.ranges.lock().allocate_range(size).ok()?);
        Some(Self { pool, range })
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn start(&self) -> *mut u8 {
        self.pool.memory.as_ptr().wrapping_add(self.range.start)
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is this value's alone, and its share of the pool keeps it mapped.
        unsafe { slice::from_raw_parts(self.start(), self.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len()) }
    }

    /// Zeroes a `part`. Whole pages are discarded, and no page enters Clear.
    pub fn clear(&mut self, part: Range<usize>) {
        static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
        assert!(part.start <= part.end && part.end <= self.len());
        let [start, end] = [part.start, part.end].map(|at| self.range.start + at);
        let head = start..start.next_multiple_of(PAGE_SIZE).min(end);
        let tail = (end - end % PAGE_SIZE).max(head.end)..end;
        let memory = &self.pool.memory;
        // These fail only after a wipe.
        let _ = memory.discard(head.end / PAGE_SIZE..tail.start / PAGE_SIZE);
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            let _ = memory.write(part.start, &ZEROS[..part.len()]);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.clear(0..self.len());
        self.pool.ranges.lock().free_range(self.range.clone());
    }
}
