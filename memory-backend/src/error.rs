//! What can go wrong. No error carries a key or a byte of the memory.

use std::io;

use thiserror::Error;

/// Why a memory could not be made.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The size is zero, too large or not whole pages.
    #[error("{0} bytes is not a usable size: give a whole number of 4 KiB pages, below 8 TiB")]
    Size(usize),
    /// Clear is below the floor.
    #[error(transparent)]
    Clear(#[from] ResizeError),
    /// This process may not handle page faults.
    #[error("cannot use userfaultfd: /dev/userfaultfd: {0}")]
    Userfaultfd(io::Error),
    /// The kernel has no `UFFDIO_MOVE`.
    #[error("this kernel has no UFFDIO_MOVE: encrypted memory needs Linux 6.8 or later")]
    KernelTooOld,
    /// Plaintext could reach swap.
    #[error(
        "cannot lock memory, so plaintext could reach this host's swap: \
         the memlock limit must be at least {needed_kib} KiB"
    )]
    Memlock {
        /// The limit that would do, as `ulimit -l` takes it.
        needed_kib: usize,
    },
    /// Some other system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
}

impl SetupError {
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}

/// Why Clear cannot have the size asked for. It keeps the size it had.
#[derive(Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResizeError {
    /// The size is below [`min_clear_pages`](crate::min_clear_pages).
    #[error(
        "a Clear of {pages} pages is too small: one instruction can need more pages than that. \
         Use at least {min}."
    )]
    TooSmall {
        /// The size asked for.
        pages: usize,
        /// The smallest size allowed.
        min: usize,
    },
    /// The kernel holds too many pages in place.
    #[error("cannot shrink Clear now: the kernel has pinned too many of its pages")]
    Pinned,
    /// The memory has been wiped.
    #[error("the memory has been wiped")]
    Wiped,
}

/// Why a read or write did not happen.
#[derive(Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum AccessError {
    /// The range is not inside the memory.
    #[error("{len} bytes at offset {offset:#x} lie outside the memory")]
    OutOfRange {
        /// The start of the range.
        offset: usize,
        /// Its length.
        len: usize,
    },
    /// The buffer would be longer than [`MAX_BUFFER`](crate::MAX_BUFFER).
    #[error("a buffer of {0} bytes is larger than the bounce reserve allows")]
    BufferTooLarge(usize),
    /// The memory has been wiped.
    #[error("the memory has been wiped")]
    Wiped,
}

/// Why the memory cannot go on. It is wiped and the process ends.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum Fatal {
    /// A sealed page is not what was sealed.
    #[error("page {0:#x} failed authentication: its ciphertext was damaged, moved or replayed")]
    BadTag(usize),
    /// Code that serves the memory panicked.
    #[error("the pager panicked")]
    Panic,
    /// Something touched a slot of the pool that has no frame.
    #[error("a page fault at {0:#x} lies outside the encrypted memory")]
    StrayFault(usize),
    /// The cipher or the random number generator refused.
    #[error("the cryptographic library could not {0}")]
    Crypto(&'static str),
    /// A system call failed.
    #[error("the pager cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
}

impl Fatal {
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
