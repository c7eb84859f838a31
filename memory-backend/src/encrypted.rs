//! The public handle: owns the engine and its threads.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::engine::Engine;
use crate::memory::{Backing, Sealed, check_range};
use crate::recency::Sampler;
use crate::{AccessError, Config, Memory, PAGE_SIZE, Recency, ResizeError, SetupError, Stats};

/// Every fault wakes all idle pagers, so more than a few do harm.
const MAX_PAGERS: usize = 4;

/// Memory of which at most [`Config::clear_pages`] pages are plaintext at any time.
///
/// Dropping it wipes it. Close a KVM VM that uses it first: KVM's own workers may be waiting for
/// a page. A child of `fork` inherits neither the memory nor its keys.
pub struct EncryptedMemory {
    pub(crate) engine: Arc<Engine>,
    threads: Vec<JoinHandle<()>>,
}

impl EncryptedMemory {
    /// Maps the memory, all zeros, and starts its pager and evictor threads.
    pub fn new(config: Config) -> Result<Self, SetupError> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let pagers = config.threads.clamp(1, cores.min(MAX_PAGERS));
        let mut memory = Self {
            engine: Arc::new(Engine::new(config)?),
            threads: Vec::new(),
        };
        for _ in 0..pagers {
            memory.spawn("pager", Engine::serve_faults)?;
        }
        memory.spawn("evictor", Engine::evict_in_background)?;
        Ok(memory)
    }

    fn spawn(&mut self, name: &str, body: fn(&Engine)) -> Result<(), SetupError> {
        let engine = Arc::clone(&self.engine);
        let thread = thread::Builder::new()
            .name(name.into())
            .spawn(move || body(&engine));
        self.threads
            .push(thread.map_err(SetupError::during("start a thread"))?);
        Ok(())
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// Whether plaintext is locked against swap. It is false only if locking was denied and the
    /// host had no swap.
    pub fn is_locked(&self) -> bool {
        self.engine.is_locked
    }

    /// Changes the size of Clear while the memory is in use. Returns once the new bound holds;
    /// [`Stats::peak`] then starts again.
    pub fn resize(&self, pages: usize) -> Result<(), ResizeError> {
        self.engine.resize(pages)
    }

    /// Sets or removes the source of hits. The one before is dropped when this returns.
    pub fn set_recency(&self, source: Option<Box<dyn Recency>>) {
        *self.engine.sampler.lock() = source.map(Sampler::new);
    }

    /// Frees the frames and ciphertext of `pages`, which then read as zeros. It waits for any
    /// that the kernel has pinned.
    pub fn discard(&self, pages: Range<usize>) -> Result<(), AccessError> {
        let engine = &*self.engine;
        let [offset, len] = [pages.start, pages.len()].map(|n| n.saturating_mul(PAGE_SIZE));
        check_range(engine, offset, len)?;
        for page in pages {
            while !(engine.step(|| engine.discard(page))).ok_or(AccessError::Wiped)? {
                thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Holds the pager still and asks the kernel how many frames the mapping, the pool and the
    /// bounce reserve have. It checks the budget without trusting the counters.
    pub fn count_frames(&self) -> io::Result<usize> {
        let engine = &self.engine;
        let _still = engine.gate.hold();
        let mut count = 0;
        for mapping in [&engine.mapping, &engine.pool.slots, &engine.bounce.frames] {
            mapping.for_each_present(|_| count += 1)?;
        }
        Ok(count)
    }

    /// Destroys the keys, Clear and Crypt. From then on the accessor fails, and a thread that
    /// touches the memory waits for ever. A [`Buffer`](crate::Buffer) is wiped when it is dropped.
    pub fn wipe(&self) {
        self.engine.wipe();
    }
}

impl Memory for EncryptedMemory {}

impl Sealed for EncryptedMemory {
    fn backing(&self) -> &dyn Backing {
        &*self.engine
    }
}

impl Drop for EncryptedMemory {
    fn drop(&mut self) {
        self.wipe();
        if self.engine.uffd.stop().is_ok() {
            for thread in self.threads.drain(..) {
                // A panic in one of them has already ended the process.
                let _ = thread.join();
            }
        }
    }
}
