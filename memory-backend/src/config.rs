//! The settings of an encrypted memory.

use std::io::Write;

use crate::{Fatal, PAGE_SIZE, SetupError, default_clear_pages};

/// The policy keeps page numbers in 32 bits.
const MAX_PAGES: usize = 1 << 31;

/// How to make an [`EncryptedMemory`](crate::EncryptedMemory).
#[non_exhaustive]
pub struct Config {
    /// The size in bytes: a whole number of pages.
    pub size: usize,
    /// The most host frames that may hold plaintext at once.
    pub clear_pages: usize,
    /// How many threads or vCPUs use the memory at once. Each needs its share of Clear.
    pub threads: usize,
    /// Reports a [`Fatal`] error, after the wipe. The process then exits with status 1.
    pub on_fatal: Box<dyn Fn(&Fatal) + Send + Sync>,
}

impl Config {
    /// The defaults for `size` bytes used by one thread. Fatal errors go to stderr.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            clear_pages: default_clear_pages(1),
            threads: 1,
            on_fatal: Box::new(|fatal| {
                // With stderr gone there is nobody left to tell.
                let _ = writeln!(std::io::stderr(), "error: {fatal}");
            }),
        }
    }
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
