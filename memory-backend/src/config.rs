//! The settings of an encrypted memory.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Fatal, PAGE_SIZE, Policy, Restore, SetupError, default_clear_pages};

/// The policy keeps page numbers in 32 bits.
const MAX_PAGES: usize = 1 << 31;
/// With a TPM, this many keys expose at most 32 MiB.
const WARM_KEYS_WITH_A_TPM: usize = 64;

/// How to make an [`EncryptedMemory`](crate::EncryptedMemory).
#[non_exhaustive]
pub struct Config {
    /// The size in bytes: a whole number of pages.
    pub size: usize,
    /// The most host frames that may hold plaintext at once.
    pub clear_pages: usize,
    /// How many threads or vCPUs use the memory at once. Each needs its share of Clear.
    pub threads: usize,
    /// How keys and pages are kept.
    pub protection: Protection,
    /// Which pages are kept in Clear.
    pub policy: Policy,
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
            clear_pages: default_clear_pages(1),
            threads: 1,
            protection: Protection::default(),
            policy: Policy::default(),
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

/// How keys and pages are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protection {
    /// Where the root is.
    pub key_root: KeyRoot,
    /// The most section keys in RAM. By default there is no bound with the root in memory, and one
    /// of 64 with a TPM.
    pub warm_keys: Option<NonZero<usize>>,
    /// A key unused for this long is dropped, and derived again when it is needed.
    pub drop_keys_after: Duration,
    /// A section gets a new key when its key is this old.
    pub rekey_after: Duration,
    /// A section gets a new key when its key has sealed this many pages.
    pub rekey_after_seals: NonZero<u32>,
    /// A page unused for this long is sealed even when Clear has room.
    pub seal_idle_after: Option<Duration>,
    /// Keeps Crypt in this file, and not in anonymous memory.
    pub arena_file: Option<PathBuf>,
    /// How frames enter and leave the mapping; by default, the best way that the kernel has.
    pub paging: Option<Paging>,
}

impl Default for Protection {
    fn default() -> Self {
        Self {
            key_root: KeyRoot::Memory,
            warm_keys: None,
            drop_keys_after: Duration::from_secs(5),
            rekey_after: Duration::from_secs(3600),
            rekey_after_seals: const { NonZero::new(1 << 20).unwrap() },
            seal_idle_after: None,
            arena_file: None,
            paging: None,
        }
    }
}

impl Protection {
    pub(crate) fn warm_limit(&self) -> usize {
        match (self.warm_keys, &self.key_root) {
            (Some(limit), _) => limit.get(),
            (None, KeyRoot::Memory) => usize::MAX,
            (None, KeyRoot::Tpm(_)) => WARM_KEYS_WITH_A_TPM,
        }
    }
}

/// Where the root, from which all section keys are derived, is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyRoot {
    /// Shielded: it is the hash of a 16 KiB prekey, so that slight decay destroys it.
    Memory,
    /// In the null hierarchy of the TPM 2.0 at this path: a device, or a simulator's Unix socket
    /// or loopback `ADDRESS:PORT`.
    Tpm(PathBuf),
}

/// How frames enter and leave the mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Paging {
    /// With `UFFDIO_MOVE`, from Linux 6.8.
    Move,
    /// Through a memfd that is mapped twice, from Linux 5.14. It is slower and cannot see pins,
    /// so nothing may pin the memory's pages.
    Memfd,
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
