//! The public handle: owns the engine and its threads.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::clear::Clear;
use super::engine::Engine;
use super::mover;
use super::pool::Pool;
use super::trace::Trace;
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::PageTable;
use crate::memory::bounce::BounceReserve;
use crate::memory::{Backing, Sealed, check_range};
use crate::policy::budget::Budget;
use crate::sys::exit_now;
use crate::sys::holder::Holder;
use crate::sys::registers;
use crate::sys::uffd::Uffd;
use crate::sys::wiper::with_wiper;
use crate::units::{SECTION_PAGES, key_section, page_count};
use crate::{
    AccessError, ActionError, Advice, AdviceError, ClearRange, Config, Custody, Fatal, LockKey,
    Memory, PAGE_SIZE, Paging, Protection, Recency, ResizeError, Saving, Secret, SetupError,
    SnapshotError, Stats, WipedBy,
};

/// Every fault wakes all idle pagers, so more than a few do harm.
const MAX_PAGERS: usize = 4;
/// How long the report of a fatal error may take.
const LONGEST_REPORT: Duration = Duration::from_secs(10);

type Confine = Arc<dyn Fn() -> io::Result<()> + Send + Sync>;

/// Memory of which at most [`Config::clear_pages`] pages are plaintext at any time.
///
/// Dropping it wipes it. Close a KVM VM that uses it first: KVM's own workers may be waiting for
/// a page. A child of `fork` inherits neither the memory nor its keys.
pub struct EncryptedMemory {
    pub(super) engine: Arc<Engine>,
    uffd: Arc<Uffd>,
    protection: Protection,
    /// How many threads use the memory at once.
    users: usize,
    /// Those before the sections for keys.
    saved_pages: usize,
    is_unswappable: bool,
    wiped_by: WipedBy,
    /// To the thread that reports a fatal error. `None` dismisses it.
    news: Sender<Option<Fatal>>,
    threads: Vec<JoinHandle<()>>,
}

impl EncryptedMemory {
    /// Maps the memory, all zeros, and starts its threads.
    pub fn new(mut config: Config) -> Result<Self, SetupError> {
        let (sender, news) = channel();
        let mut memory = Self::assemble(&mut config, sender)?;
        // The thread that meets a fatal error may be in a sandbox, so this one reports it.
        let (tell, wiped_by) = channel();
        memory.spawn("reporter", move |engine| {
            let report = |wiped_by| {
                let _ = tell.send(wiped_by);
                if let Ok(Some(fatal)) = news.recv() {
                    engine.crypt.arena.remove_file();
                    let _ = catch_unwind(AssertUnwindSafe(|| (config.on_fatal)(&fatal)));
                    exit_now(1);
                }
            };
            if engine.clear.pool.holder().is_the_module() {
                return report(WipedBy::Module);
            }
            let wipe = || engine.steps.wiper.wipe_after_death();
            with_wiper(&wipe, |has_one| match has_one {
                true => report(WipedBy::Wiper),
                false => report(WipedBy::Nobody),
            });
        })?;
        memory.wiped_by = wiped_by.recv().unwrap_or_default();

        let confine: Confine = config.confine.into();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..config.threads.clamp(1, cores.min(MAX_PAGERS)) {
            let uffd = Arc::clone(&memory.uffd);
            memory.spawn_confined(
                "pager",
                &confine,
                move |Engine { pager, resizer, .. }| {
                    pager.run(&uffd, |took| resizer.grow_if_thrashing(took));
                },
            )?;
        }
        memory.spawn_confined("evictor", &confine, |engine| engine.evictor.run())?;
        let keep = move |engine: &Engine| engine.keeper.run(&config.protection);
        memory.spawn_confined("keeper", &confine, keep)?;
        Ok(memory)
    }

    fn assemble(config: &mut Config, news: Sender<Option<Fatal>>) -> Result<Self, SetupError> {
        let saved_pages = page_count(config.size)?;
        let pages = match config.key_sections {
            0 => saved_pages,
            count => page_count(key_section(config.size, count).start * PAGE_SIZE)?,
        };
        let restore = config.restore.take();
        if let Some(saved) = restore.as_ref().map(|restore| restore.snapshot.size())
            && saved != config.size
        {
            return Err(SetupError::SnapshotSize(saved));
        }
        let budget = Budget::new(config.clear_pages, config.threads, pages)?;
        config.protection.key_root = config.protection.key_root.settle()?;
        let uffd = Arc::new(Uffd::open(config.protection.paging)?);
        let bounce = BounceReserve::new()?;
        let (mover, is_unswappable) =
            mover::setup::new(&uffd, &config.protection.key_root, pages, &bounce.frames)?;
        check_room(mover.holder(), budget)?;
        let records = restore.as_ref().map_or(&[][..], |restore| &restore.records);
        let table = PageTable::new(pages, |at| records.get(at).map_or(0, |it| it.present()));
        let clear = Clear::new(table, Pool::new(mover, budget), config.policy);
        let crypt = Crypt::new(pages, &config.protection, restore)?;
        let (trace, reporter) = (Trace::new(config.trace.take()), news.clone());
        let report = Box::new(move |fatal| {
            if reporter.send(Some(fatal)).is_ok() {
                thread::sleep(LONGEST_REPORT);
            }
        });
        let mut engine = Engine::new(clear, crypt, bounce, trace, report);
        engine.accessor.has_public_pages = config.public_pages && uffd.can_write_protect;
        Ok(Self {
            engine: Arc::new(engine),
            uffd,
            protection: config.protection.clone(),
            users: config.threads,
            saved_pages,
            is_unswappable,
            wiped_by: WipedBy::Nobody,
            news,
            threads: Vec::new(),
        })
    }

    fn spawn_confined(
        &mut self,
        name: &str,
        confine: &Confine,
        body: impl FnOnce(&Engine) + Send + 'static,
    ) -> Result<(), SetupError> {
        let (confine, (sender, confined)) = (Arc::clone(confine), channel());
        self.spawn(name, move |engine| {
            let result = confine();
            let is_confined = result.is_ok();
            if sender.send(result).is_ok() && is_confined {
                body(engine);
            }
        })?;
        let result = confined.recv().unwrap_or_else(|e| Err(io::Error::other(e)));
        result.map_err(SetupError::during("confine a thread"))
    }

    fn spawn(
        &mut self,
        name: &str,
        body: impl FnOnce(&Engine) + Send + 'static,
    ) -> Result<(), SetupError> {
        let engine = Arc::clone(&self.engine);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            // It starts with its parent's registers.
            registers::forget();
            body(&engine);
        });
        self.threads
            .push(thread.map_err(SetupError::during("start a thread"))?);
        Ok(())
    }

    fn checked(&self, range: ClearRange) -> Result<ClearRange, ResizeError> {
        let budget = |pages| Budget::new(pages, self.users, self.engine.clear.pages.len());
        budget(range.least())?;
        check_room(self.engine.clear.pool.holder(), budget(range.most())?).map(|()| range)
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        let (mut stats, keys) = (self.engine.stats(), &self.engine.crypt.keys);
        let [first, end] = [self.saved_pages, self.engine.clear.pages.len()];
        if !self.engine.steps.gate.is_shut() {
            for section in first.div_ceil(SECTION_PAGES)..end.div_ceil(SECTION_PAGES) {
                let (pages, is_warm) = keys.usage(section);
                stats.kept_keys += pages;
                stats.exposed_keys += if is_warm && !stats.is_locked {
                    pages
                } else {
                    0
                };
            }
        }
        stats
    }

    /// Whether plaintext is locked against swap. It is false only if locking was denied and the
    /// host had no swap.
    pub fn is_unswappable(&self) -> bool {
        self.is_unswappable
    }

    /// What would become of Clear if this process were killed, or the kernel compacted its memory.
    pub fn custody(&self) -> Custody {
        Custody {
            wiped_by: self.wiped_by,
            held_in_place: self.engine.clear.pool.holder().has_held_all(),
        }
    }

    /// The settings that it was made with, and the root that it got.
    pub fn protection(&self) -> &Protection {
        &self.protection
    }

    /// The way of paging that is in use.
    pub fn paging(&self) -> Paging {
        self.uffd.paging
    }

    /// Gives Clear another size while the memory is in use, or a range in which it follows the work.
    /// Returns once the new bound holds; [`Stats::peak`] then starts again.
    pub fn resize(&self, pages: impl Into<ClearRange>) -> Result<(), ResizeError> {
        self.engine.resizer.choose(self.checked(pages.into())?)
    }

    /// The same, for a rule that must never override a request: once [`Self::resize`] has been
    /// used, this does nothing and returns false.
    pub fn adjust(&self, pages: impl Into<ClearRange>) -> Result<bool, ResizeError> {
        self.engine.resizer.adjust(self.checked(pages.into()))
    }

    /// Watches the memory's users for up to `period`, and predicts what other sizes of Clear would
    /// cost them. They are slower meanwhile. It needs a [`Recency`] source.
    pub fn advise(&self, period: Duration) -> Result<Advice, AdviceError> {
        self.engine.watcher.advise(period, self.users)
    }

    /// Sets or removes the source of hits. The one before is dropped when this returns.
    pub fn set_recency(&self, source: Option<Box<dyn Recency>>) {
        self.engine.sampler.set_source(source);
    }

    /// Frees the frames and ciphertext of `pages`, which then read as zeros. It waits for any
    /// that the kernel has pinned.
    pub fn discard(&self, mut pages: Range<usize>) -> Result<(), AccessError> {
        let [offset, len] = [pages.start, pages.len()].map(|n| n.saturating_mul(PAGE_SIZE));
        check_range(self.backing(), offset, len)?;
        pages.try_for_each(|page| self.engine.evictor.discard(page))
    }

    /// Holds the pager still and asks the kernel how many frames the mapping, the pool and the
    /// bounce reserve have. It checks the budget without trusting the counters.
    pub fn count_frames(&self) -> io::Result<usize> {
        let _still = self.engine.steps.gate.hold();
        let bounce_frames = self.backing().bounce().frames.count_present()?;
        Ok(self.engine.clear.pool.count_frames()? + bounce_frames)
    }

    /// Empties Clear. Faults wait until it is empty, and then bring pages back as usual.
    pub fn seal(&self) -> Result<(), ActionError> {
        self.engine.evictor.evict_all()
    }

    /// Seals all of Crypt again under new section keys, while the memory is in use.
    pub fn rekey(&self) -> Result<(), ActionError> {
        Ok(self.engine.rekeyer.rekey_all()?)
    }

    /// Seals Clear, the salts, the memory's key and the caller's `state` under `key`, and destroys
    /// that and every other key. Until [`Self::unlock`], faults wait and the accessor fails.
    ///
    /// A [`Buffer`](crate::Buffer) that is still out half a second later is wiped under its holder,
    /// and again about every second until it is dropped. Until then it counts as resident.
    pub fn lock(&self, key: LockKey, state: &[u8]) -> Result<(), ActionError> {
        self.engine.locker.lock(key, state)
    }

    /// Undoes [`Self::lock`], given the bytes of its key, and returns the `state`. The root may be a
    /// new one by now: another master, or a TPM that has been reset. With none it stays locked.
    pub fn unlock(&self, key: &[u8]) -> Result<Secret, ActionError> {
        self.engine.locker.unlock(key)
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
        (self.engine.saver).begin(self.saved_pages, key, wrapped_key, state)
    }

    /// The bytes of the memory that the snapshot in progress has been through, and all of them.
    pub fn save_progress(&self) -> Option<(usize, usize)> {
        let [done, all] = [self.engine.saver.progress()?, self.saved_pages];
        Some((done.min(all) * PAGE_SIZE, all * PAGE_SIZE))
    }

    /// Destroys the keys and Clear. From then on the accessor fails, and a thread that touches the
    /// memory waits. Buffers are treated as by [`Self::lock`].
    ///
    /// It fails if a thread was still stuck on a disk or a TPM after five seconds. All else is then
    /// wiped, but that thread may have a key on its stack, until it comes back.
    pub fn wipe(&self) -> Result<(), ActionError> {
        // The first destroys all that it can. The others are for a host that is only slow.
        let is_whole = (0..5).any(|_| self.engine.steps.wiper.wipe());
        is_whole.then_some(()).ok_or(ActionError::Stuck)
    }

    /// Wipes, and then lets whoever touches the memory go on with zeros. It is for ending threads
    /// that may be waiting for a page, once they can do no harm with a wrong one.
    pub fn abandon(&self) -> io::Result<()> {
        let engine = &self.engine;
        engine.steps.wiper.wipe();
        self.uffd.unregister(engine.clear.pool.mapping())?;
        engine.crypt.arena.remove_file();
        engine.crypt.keys.unload_root();
        engine.keeper.trace.flush();
        Ok(())
    }
}

/// Refuses now a Clear that the holder would refuse in the middle of a fault.
fn check_room(holder: &Holder, budget: Budget) -> Result<(), ResizeError> {
    /// The bounce frames, and the stacks of the cipher.
    const OTHER_FRAMES: usize = 256;
    match holder.room().map(|room| room.saturating_sub(OTHER_FRAMES)) {
        Some(most) if budget.frames > most => Err(ResizeError::TooLarge {
            pages: budget.pages,
            most,
        }),
        _ => Ok(()),
    }
}

impl Memory for EncryptedMemory {}

impl Sealed for EncryptedMemory {
    fn backing(&self) -> &dyn Backing {
        &self.engine.accessor
    }
}

impl Drop for EncryptedMemory {
    fn drop(&mut self) {
        let engine = &self.engine;
        let is_still = engine.steps.wiper.wipe();
        // In case the tables have missed a frame. There is nobody left to tell of an error.
        let _ = engine.clear.pool.sweep();
        engine.crypt.arena.remove_file();
        let _ = self.news.send(None);
        // A thread that is stuck on a disk or a TPM is left behind.
        if self.uffd.stop().is_ok() && is_still {
            for thread in self.threads.drain(..) {
                // A panic in one of them has already ended the process.
                let _ = thread.join();
            }
        }
    }
}
