//! The state that the pager, the evictor and the accessor share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::bounce::BounceReserve;
use crate::budget::{BOUNCE_FRAMES, Budget};
use crate::cipher::Crypt;
use crate::config::page_count;
use crate::gate::Gate;
use crate::pages::PageTable;
use crate::policy::Policy;
use crate::pool::Pool;
use crate::readahead::ReadAhead;
use crate::recency::Sampler;
use crate::stats::Counters;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Uffd;
use crate::{Config, Fatal, PAGE_SIZE, SetupError, Stats, host};

pub(crate) struct Engine {
    /// The addresses that users of the memory see.
    pub(crate) mapping: Mapping,
    pub(crate) pool: Pool,
    /// After the mappings, so that it closes last: without it they would read as zeros.
    pub(crate) uffd: Uffd,
    pub(crate) bounce: BounceReserve,
    pub(crate) crypt: Crypt,
    pub(crate) pages: PageTable,
    pub(crate) policy: Mutex<Policy>,
    pub(crate) read_ahead: Mutex<ReadAhead>,
    pub(crate) sampler: Mutex<Option<Sampler>>,
    pub(crate) gate: Gate,
    pub(crate) counters: Counters,
    pub(crate) threads: usize,
    pub(crate) is_locked: bool,
    /// Held by the one resize in progress.
    pub(crate) resizing: Mutex<()>,
    /// Held by the one wipe in progress.
    pub(crate) wiping: Mutex<()>,
    pub(crate) on_fatal: Box<dyn Fn(&Fatal) + Send + Sync>,
    #[cfg(feature = "test-hooks")]
    pub(crate) panic_on_fault: std::sync::atomic::AtomicBool,
}

impl Engine {
    pub(crate) fn new(config: Config) -> Result<Self, SetupError> {
        let pages = page_count(config.size)?;
        let budget = Budget::new(config.clear_pages, config.threads, pages)?;
        let uffd = Uffd::open()?;
        let mapping = Mapping::for_plaintext(pages).map_err(SetupError::during("map memory"))?;
        let pool = Pool::new(budget)?;
        let bounce = BounceReserve::new()?;
        let crypt = Crypt::new(pages).map_err(SetupError::during("map the arena"))?;

        let is_locked = lock_all(&mapping, &pool.slots, &bounce.frames)?;
        for mapping in [&mapping, &pool.slots] {
            uffd.register(mapping)
                .map_err(SetupError::during("register memory with userfaultfd"))?;
        }
        let no_root = SetupError::during("make the root key");
        (crypt.keys.make_root()).map_err(|fatal| no_root(std::io::Error::other(fatal)))?;

        Ok(Self {
            mapping,
            pool,
            uffd,
            bounce,
            crypt,
            pages: PageTable::new(pages),
            policy: Mutex::new(Policy::new(pages, budget)),
            read_ahead: Mutex::default(),
            sampler: Mutex::new(None),
            gate: Gate::default(),
            counters: Counters::default(),
            threads: config.threads,
            is_locked,
            resizing: Mutex::new(()),
            wiping: Mutex::new(()),
            on_fatal: config.on_fatal,
            #[cfg(feature = "test-hooks")]
            panic_on_fault: false.into(),
        })
    }

    /// Runs one step that moves frames or uses keys. Returns `None` if the memory is wiped. If the
    /// step fails or panics, the process ends.
    pub(crate) fn step<T>(&self, work: impl FnOnce() -> Result<T, Fatal>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.gate.enter().map(|_pass| work())));
        match outcome.unwrap_or(Some(Err(Fatal::Panic)))? {
            Ok(value) => Some(value),
            Err(fatal) => self.die(&fatal),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let usage = self.pool.usage();
        Stats {
            pages: usage.budget.pages,
            resident: usage.resident,
            peak: usage.peak,
            frames: usage.frames + BOUNCE_FRAMES,
            crypt: self.crypt.pages.load(Relaxed),
            faults: self.counters.faults.load(Relaxed),
            prefetched: self.counters.prefetched.load(Relaxed),
            evictions: self.counters.evictions.load(Relaxed),
            bounced: self.counters.bounced.load(Relaxed),
            hits_seen: self.counters.hits_seen.load(Relaxed),
            metadata_bytes: self.pages.len()
                + self.policy.lock().metadata_bytes()
                + self.crypt.arena.metadata_bytes()
                + self.crypt.keys.metadata_bytes(),
        }
    }
}

/// Keeps plaintext out of swap. Returns false if that is denied and there is no swap.
fn lock_all(memory: &Mapping, pool: &Mapping, bounce: &Mapping) -> Result<bool, SetupError> {
    // Locking and dropping this shows that the limit has room for the stacks too.
    let stacks = Mapping::anonymous(host::LOCKED_STACK_BYTES / PAGE_SIZE)
        .map_err(SetupError::during("map memory"))?;
    if [bounce, pool, memory, &stacks]
        .iter()
        .all(|m| m.lock().is_ok())
    {
        return Ok(true);
    }
    if host::has_swap() {
        let needed_kib = host::memlock_needed(memory.len()).div_ceil(1024);
        return Err(SetupError::Memlock { needed_kib });
    }
    // Frames move only between mappings that are both locked or both not.
    for mapping in [memory, pool] {
        mapping
            .unlock()
            .map_err(SetupError::during("unlock memory"))?;
    }
    Ok(false)
}
