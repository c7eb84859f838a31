//! The settings of an encrypted memory.

use std::io::{self, Write};

use crate::{Fatal, Policy, Protection, Restore, default_clear_pages};

/// How to make an [`EncryptedMemory`](crate::EncryptedMemory).
pub struct Config {
    /// The size in bytes: a whole number of pages.
    pub size: usize,
    /// How many sections follow `size`, for keys of the caller's own: see
    /// [`key_section`](crate::key_section). They are kept as any others are, but never saved.
    pub key_sections: usize,
    /// The most host frames that may hold plaintext at once.
    pub clear_pages: usize,
    /// How many threads or vCPUs use the memory at once. Each needs its share of Clear.
    pub threads: usize,
    /// How keys and pages are kept.
    pub protection: Protection,
    /// Which pages are kept in Clear.
    pub policy: Policy,
    /// Whether pages that are no secret stay outside Clear, where the kernel can write-protect them.
    /// See [`Buffer::store_public`](crate::Buffer::store_public).
    pub public_pages: bool,
    /// Starts with the contents of a snapshot of the same size, in place of zeros.
    pub restore: Option<Restore>,
    /// Gets the number of each page that faults, in decimal, one to a line.
    pub trace: Option<Box<dyn Write + Send>>,
    /// Runs first on each thread that handles plaintext, to put it in a sandbox.
    pub confine: Box<dyn Fn() -> io::Result<()> + Send + Sync>,
    /// Reports a [`Fatal`] error, after the wipe, on a thread that is not confined. The process
    /// then exits with status 1.
    pub on_fatal: Box<dyn Fn(&Fatal) + Send + Sync>,
}

impl Config {
    /// The defaults for `size` bytes used by one thread. Fatal errors go to stderr.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            key_sections: 0,
            clear_pages: default_clear_pages(1),
            threads: 1,
            protection: Protection::default(),
            policy: Policy::default(),
            public_pages: false,
            restore: None,
            trace: None,
            confine: Box::new(|| Ok(())),
            on_fatal: Box::new(|fatal| {
                // With stderr gone there is nobody left to tell.
                let _ = writeln!(io::stderr(), "error: {fatal}");
            }),
        }
    }
}
