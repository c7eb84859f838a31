//! The public handle: owns the engine and its threads.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::memory::{Backing, Sealed, check_range};
use crate::region::engine::Engine;
use crate::region::gate::{IfLocked, Mode};
use crate::region::recency::Sampler;
use crate::region::trace::Trace;
use crate::{
    AccessError, ActionError, Advice, AdviceError, Config, LockKey, Memory, PAGE_SIZE, Paging,
    Protection, Recency, ResizeError, Saving, Secret, SetupError, SnapshotError, Stats,
};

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
    /// Maps the memory, all zeros, and starts its threads.
    pub fn new(mut config: Config) -> Result<Self, SetupError> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let pagers = config.threads.clamp(1, cores.min(MAX_PAGERS));
        let (sender, news) = channel();
        let mut memory = Self {
            engine: Arc::new(Engine::new(&mut config, sender)?),
            threads: Vec::new(),
        };
        let on_fatal = config.on_fatal;
        memory.spawn("reporter", move |engine| {
            engine.report_death(&news, &*on_fatal);
        })?;

        let confine: Arc<dyn Fn() -> io::Result<()> + Send + Sync> = config.confine.into();
        let pager: (_, fn(&Engine)) = ("pager", Engine::serve_faults);
        let others: [(_, fn(&Engine)); 2] = [
            ("evictor", Engine::evict_in_background),
            ("keeper", Engine::keep_house),
        ];
        for (name, body) in std::iter::repeat_n(pager, pagers).chain(others) {
            let (confine, (sender, confined)) = (Arc::clone(&confine), channel());
            memory.spawn(name, move |engine| {
                let result = confine();
                let is_confined = result.is_ok();
                if sender.send(result).is_ok() && is_confined {
                    body(engine);
                }
            })?;
            (confined.recv().unwrap_or_else(|e| Err(io::Error::other(e))))
                .map_err(SetupError::during("confine a thread"))?;
        }
        Ok(memory)
    }

    fn spawn(
        &mut self,
        name: &str,
        body: impl FnOnce(&Engine) + Send + 'static,
    ) -> Result<(), SetupError> {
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
    pub fn is_unswappable(&self) -> bool {
        self.engine.is_unswappable
    }

    /// The settings that it was made with.
    pub fn protection(&self) -> &Protection {
        &self.engine.protection
    }

    /// The way of paging that is in use.
    pub fn paging(&self) -> Paging {
        self.engine.uffd.paging
    }

    /// Changes the size of Clear while the memory is in use. Returns once the new bound holds;
    /// [`Stats::peak`] then starts again.
    pub fn resize(&self, pages: usize) -> Result<(), ResizeError> {
        let mut is_chosen = self.engine.resizing.lock();
        self.engine.resize(pages).map(|()| *is_chosen = true)
    }

    /// The same, for a rule that must never override a request: once [`Self::resize`] has been
    /// used, this does nothing and returns false.
    pub fn adjust(&self, pages: usize) -> Result<bool, ResizeError> {
        let is_chosen = self.engine.resizing.lock();
        if !*is_chosen {
            self.engine.resize(pages)?;
        }
        Ok(!*is_chosen)
    }

    /// Watches the memory's users for up to `period`, and predicts what other sizes of Clear would
    /// cost them. They are slower meanwhile. It needs a [`Recency`] source.
    pub fn advise(&self, period: Duration) -> Result<Advice, AdviceError> {
        self.engine.advise(period)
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
            while !engine.step(IfLocked::Fail, || engine.discard(page))? {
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
        for mapping in (engine.pool.mover.holders().into_iter()).chain([&engine.bounce.frames]) {
            mapping.for_each_present(|_| count += 1)?;
        }
        Ok(count)
    }

    /// Empties Clear. Faults wait until it is empty, and then bring pages back as usual.
    pub fn seal(&self) -> Result<(), ActionError> {
        let engine = &*self.engine;
        engine.alone(Mode::Open, Mode::Open, || {
            let is_empty = engine.empty_clear(|unmapped| unmapped.seal(&engine.crypt))?;
            Ok(is_empty.then_some(()))
        })
    }

    /// Seals all of Crypt again under new section keys, while the memory is in use.
    pub fn rekey(&self) -> Result<(), ActionError> {
        Ok(self.engine.rekey_all()?)
    }

    /// Seals Clear, the salts, the root's secret and the caller's `state` under `key`, and destroys
    /// that and every other key. Until [`Self::unlock`], faults wait and the accessor fails.
    ///
    /// A [`Buffer`](crate::Buffer) that is still out half a second later is wiped under its holder.
    pub fn lock(&self, key: LockKey, state: &[u8]) -> Result<(), ActionError> {
        self.engine.lock(key, state)
    }

    /// Undoes [`Self::lock`], given the bytes of its key, and returns the `state`.
    pub fn unlock(&self, key: &[u8]) -> Result<Secret, ActionError> {
        self.engine.unlock(key)
    }

    /// Writes a snapshot to `file`: [`Self::begin_save`], and then [`Saving::write_to`].
    pub fn save(
        &self,
        file: &File,
        key: LockKey,
        wrapped_key: &[u8],
        state: &[u8],
    ) -> Result<(), SnapshotError> {
        self.begin_save(key, wrapped_key, state)?.write_to(file)
    }

    /// Starts a snapshot: seals the caller's `state` under `key`, which will also seal the section
    /// keys. `wrapped_key` is stored as it is, for whoever loads the snapshot. The caller can now
    /// wipe its `state`, before the long part.
    pub fn begin_save(
        &self,
        key: LockKey,
        wrapped_key: &[u8],
        state: &[u8],
    ) -> Result<Saving<'_>, SnapshotError> {
        Saving::begin(&self.engine, key, wrapped_key, state)
    }

    /// Destroys the keys and Clear. From then on the accessor fails, and a thread that touches the
    /// memory waits. Buffers are treated as by [`Self::lock`].
    pub fn wipe(&self) {
        self.engine.wipe();
    }

    /// Wipes, and then lets whoever touches the memory go on with zeros. It is for ending threads
    /// that may be waiting for a page, once they can do no harm with a wrong one.
    pub fn abandon(&self) -> io::Result<()> {
        self.wipe();
        let engine = &self.engine;
        engine.uffd.unregister(engine.pool.mover.mapping())?;
        engine.crypt.arena.remove_file();
        engine.crypt.keys.unload_root();
        engine.trace.iter().for_each(Trace::flush);
        Ok(())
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
        let engine = &self.engine;
        let is_still = engine.wipe();
        // In case the tables have missed a frame. There is nobody left to tell of an error.
        let _ = engine.pool.mover.sweep();
        engine.crypt.arena.remove_file();
        let _ = engine.news.send(None);
        // A thread that is stuck on a disk or a TPM is left behind.
        if engine.uffd.stop().is_ok() && is_still {
            for thread in self.threads.drain(..) {
                // A panic in one of them has already ended the process.
                let _ = thread.join();
            }
        }
    }
}
