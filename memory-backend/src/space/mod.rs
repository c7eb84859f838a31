//! Encrypted memory for the mappings of a whole process, wherever they are and however they change.
//!
//! One thread, the pager, owns the [`Space`]. It must never touch memory that it pages. No other
//! thread holds a lock that the pager needs, since any of them can fault at any instruction. They
//! ask for what they want by touching the [bell](Space::bell), which is a fault like any other.

mod calls;
mod fork;
mod frames;
mod paging;
mod store;
mod table;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rangemap::RangeMap;

use crate::policy::Chooser;
use crate::policy::budget::Budget;
use crate::sys::foreign::Program;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Woken;
use crate::{Fatal, PAGE_SIZE, Policy, SetupError, Stats};
pub use calls::{Answer, Source};
use frames::Frames;
use store::Store;
use table::{CHUNK, Table};

/// How long a wiped frame may wait for reuse before the wipe is flushed to DRAM.
const IDLE: Duration = Duration::from_millis(10);
/// How often keys are looked at while any is warm, and while none is.
const TICKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// Faults wait for these.
const REKEYS_PER_TICK: usize = 16;

/// The encrypted part of this process's address space.
pub struct Space {
    program: Program,
    /// The pages that are paged, numbered from address zero.
    regions: RangeMap<usize, Traits>,
    table: Table,
    policy: Chooser,
    /// The indices that `policy` has room for.
    capacity: usize,
    store: Store,
    /// Pages that must stay in Clear: for as long as a thread lives, or for ever.
    kept: Vec<(usize, Option<usize>)>,
    stats: Stats,
    bell: Mapping,
    born: Instant,
    last_tick: Instant,
    /// Keys may be warm or worn.
    is_busy: bool,
    frames: Frames,
}

/// What the program has said of a range.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Traits {
    wipe_on_fork: bool,
    dont_fork: bool,
    grows_down: bool,
    /// The loader may unmap it without warning.
    is_plugin: bool,
}

/// What [`Space::serve`] leaves to its caller.
pub enum Event {
    /// A thread has touched the bell, and waits for [`Space::answer_bell`].
    Bell,
    /// The other descriptor is readable.
    Readable,
}

impl Space {
    /// A space with no pages yet.
    ///
    /// # Safety
    /// Its methods map, unmap and wipe whatever they are told to. They may be told only what the
    /// program has asked for, and never given memory that the calling thread uses.
    #[allow(unsafe_code)]
    pub unsafe fn new(clear_pages: usize) -> Result<Self, SetupError> {
        // SAFETY: the caller vouches for every use.
        let program = unsafe { Program::new() };
        let (budget, capacity) = (Budget::for_a_process(clear_pages)?, 16 * CHUNK);
        let frames = Frames::new(program)?;
        let bell =
            Mapping::anonymous(1).and_then(|bell| frames.uffd.register(&bell).map(|()| bell));
        Ok(Self {
            program,
            regions: RangeMap::new(),
            table: Table::default(),
            policy: Chooser::new(Policy::Adaptive, capacity, budget),
            capacity,
            store: Store::new(),
            kept: Vec::new(),
            stats: Stats::default(),
            bell: bell.map_err(SetupError::during("map the bell"))?,
            born: Instant::now(),
            last_tick: Instant::now(),
            is_busy: true,
            frames,
        })
    }

    /// The address of a page. To ring, drop it with `MADV_DONTNEED_LOCKED` and then read it.
    pub fn bell(&self) -> usize {
        self.bell.as_ptr().expose_provenance()
    }

    /// Lets the thread that rang go on.
    pub fn answer_bell(&self) -> Result<(), Fatal> {
        let uffd = &self.frames.uffd;
        (uffd
            .map_zeros(&self.bell)
            .or_else(|_| uffd.wake(&self.bell, 0)))
        .map_err(Fatal::during("answer a request"))
    }

    /// Answers faults and looks after the keys, until the bell rings or `other` is readable.
    pub fn serve(&mut self, other: Option<BorrowedFd<'_>>) -> Result<Event, Fatal> {
        loop {
            let tick = TICKS[usize::from(!self.is_busy)];
            let timeout = if self.frames.needs_flush { IDLE } else { tick };
            let woken = self.frames.uffd.wait(other, Some(timeout));
            let now = Instant::now();
            if now - self.last_tick >= TICKS[0] {
                self.last_tick = now;
                let (store, age) = (&mut self.store, now - self.born);
                self.is_busy = (self.frames)
                    .with_scratch(|scratch| store.keep_house(age, REKEYS_PER_TICK, scratch))?;
            }
            match woken.map_err(Fatal::during("read the next fault"))? {
                Woken::Timeout => self.frames.flush(),
                Woken::Other => {
                    self.is_busy = true;
                    return Ok(Event::Readable);
                }
                Woken::Fault(address) => {
                    self.is_busy = true;
                    if self.bell.page_at(address).is_some() {
                        return Ok(Event::Bell);
                    }
                    self.fault(address / PAGE_SIZE)?;
                    self.stats.fault_nanoseconds +=
                        now.elapsed().as_nanos().try_into().unwrap_or(0);
                    self.top_up()?;
                }
            }
        }
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        let resident = self.policy.lists.len();
        let mut stats = Stats {
            pages: self.policy.lists.budget.pages,
            resident,
            frames: resident + self.frames.free,
            metadata_bytes: self.policy.metadata_bytes() + self.table.indices() * size_of::<u32>(),
            ..self.stats
        };
        self.store.count_into(&mut stats);
        stats
    }

    /// The policy's name for `page`.
    fn index(&mut self, page: usize) -> usize {
        let index = self.table.index(page);
        if index >= self.capacity {
            self.capacity = 2 * self.table.indices();
            let clear = self.policy.lists.pages();
            self.policy = Chooser::new(Policy::Adaptive, self.capacity, self.policy.lists.budget);
            (clear.into_iter()).for_each(|index| self.policy.lists.prefetched(index));
        }
        index
    }
}
