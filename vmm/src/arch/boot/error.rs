//! Why a guest cannot be booted.

use std::io;
use std::path::PathBuf;

/// A kernel or an initrd, and what is wrong with it.
#[derive(Debug, thiserror::Error)]
#[error("{role} {}: {problem}", path.display())]
pub struct BootError {
    pub(super) role: &'static str,
    pub(super) path: PathBuf,
    pub(super) problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Memory(#[from] memory_backend::AccessError),
    #[error("it is {0}")]
    NotAFile(&'static str),
    #[error("it looks like {0}. Give an x86-64 bzImage or ELF vmlinux.")]
    NotAKernel(&'static str),
    #[error("it is shorter than its headers say. Was its download cut off?")]
    Truncated,
    #[error("it cannot be booted: {0}")]
    Unsupported(&'static str),
    #[error(
        "its command line is limited to {limit} bytes. --cmdline has {len}, and cryptvmm adds {ours}."
    )]
    CmdlineTooLong {
        len: usize,
        ours: usize,
        limit: usize,
    },
    #[error(
        "with any initrd it needs {needed} MiB just to be loaded, and the guest has {has} MiB. \
         Use --memory {needed}M at the very least."
    )]
    GuestTooSmall { needed: u64, has: u64 },
    #[error(
        "with any initrd it needs {needed} MiB, and both must lie in the first {reach} MiB. \
         Put the files on a --disk instead."
    )]
    OutOfReach { needed: u64, reach: u64 },
}
