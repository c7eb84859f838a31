//! The ordinary program that does what the [`PatternGuest`] does, but for the disk.

use std::io::{self, Read, Write, stdin, stdout};
use std::thread;

use crate::PatternGuest;

const BLOCKS_PER_PAGE: usize = 4096 / 16;

impl PatternGuest {
    /// Fills as many pages of the heap as the guest whose `kernel` file this is would fill, and
    /// then checks and rewrites them until there is any input. It prints what the guest prints.
    pub fn imitate(kernel: &[u8]) -> io::Result<()> {
        let guest = Self::from_kernel(kernel).ok_or(io::ErrorKind::InvalidData)?;
        let pattern = u128::from_le_bytes(guest.pattern());
        let mut heap = vec![pattern; guest.pages() * BLOCKS_PER_PAGE];
        let input = thread::Builder::new().spawn(|| stdin().read(&mut [0]))?;
        loop {
            for round in heap.chunks_mut(Self::PAGES_PER_ROUND * BLOCKS_PER_PAGE) {
                let is_intact = round.iter().all(|block| *block == pattern);
                std::hint::black_box(round).fill(pattern);
                stdout().write_all(if is_intact { b"." } else { b"!" })?;
                stdout().flush()?;
                if input.is_finished() {
                    // So that it is for the exit to wipe it, and not for the allocator.
                    std::mem::forget(heap);
                    return Ok(());
                }
            }
        }
    }
}
