//! The sizes and times that every part agrees on.

use std::time::{Duration, Instant};

use crate::SetupError;

/// The unit of paging and of sealing, in bytes.
pub const PAGE_SIZE: usize = 4096;
/// The most pages that are moved at once.
pub(crate) const MAX_RUN: usize = u64::BITS as usize;
/// Pages that share a key: 512 KiB.
pub const SECTION_PAGES: usize = 128;
/// The policy keeps page numbers in 32 bits.
const MAX_PAGES: usize = 1 << 31;
/// How long a pin may last before it counts as one for good.
const PINNED_FOR_GOOD: Duration = Duration::from_secs(5);
/// The pause when every page that could leave is busy or pinned.
pub(crate) const BACK_OFF: Duration = Duration::from_millis(1);

/// Tells a pin for good from a process that the host has kept from running, as it does to a pod of
/// low priority. Such a gap counts for little.
pub(crate) struct PinWatch {
    looked: Instant,
    waited: Duration,
}

impl PinWatch {
    const LONGEST_GAP: Duration = Duration::from_millis(100);

    pub(crate) fn start() -> Self {
        let (looked, waited) = (Instant::now(), Duration::ZERO);
        Self { looked, waited }
    }

    /// Call it after each try that has failed.
    pub(crate) fn is_for_good(&mut self) -> bool {
        let gap = std::mem::replace(&mut self.looked, Instant::now()).elapsed();
        self.waited += gap.min(Self::LONGEST_GAP);
        self.waited > PINNED_FOR_GOOD
    }
}

/// The pages of the section for keys that has `index`, after a memory of `size` bytes. With the
/// number of such sections, its start is the end of the whole.
pub fn key_section(size: usize, index: usize) -> std::ops::Range<usize> {
    let first = (size.div_ceil(SECTION_PAGES * PAGE_SIZE) + index) * SECTION_PAGES;
    first..first + SECTION_PAGES
}

/// The number of pages in a memory of `size` bytes.
pub(crate) fn page_count(size: usize) -> Result<usize, SetupError> {
    let pages = size / PAGE_SIZE;
    if size.is_multiple_of(PAGE_SIZE) && (1..MAX_PAGES).contains(&pages) {
        Ok(pages)
    } else {
        Err(SetupError::Size(size))
    }
}

pub(crate) fn is_zero(frame: &[u8]) -> bool {
    // Folding a whole chunk before testing it lets the compiler use vectors.
    frame
        .chunks_exact(128)
        .all(|chunk| chunk.iter().fold(0, |all, byte| all | byte) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_gap_is_no_pin_for_good_but_many_tries_are() {
        let mut watch = PinWatch::start();
        let mut after = |gap| {
            watch.looked = Instant::now() - gap;
            watch.is_for_good()
        };
        assert!(!after(2 * PINNED_FOR_GOOD));
        assert!((0..5000).any(|_| after(BACK_OFF)));
    }
}
