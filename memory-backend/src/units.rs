//! The sizes and times that every part agrees on.

use std::time::Duration;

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
pub(crate) const PINNED_FOR_GOOD: Duration = Duration::from_secs(5);
/// The pause when every page that could leave is busy or pinned.
pub(crate) const BACK_OFF: Duration = Duration::from_millis(1);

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
