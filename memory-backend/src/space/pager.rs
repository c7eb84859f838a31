//! The state of a space, and the loop in which its pager waits for faults.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::frames::{Frames, Unmapped};
use super::headroom::Headroom;
use super::kept::Kept;
use super::locked::{Latecomers, LockedKeys};
use super::pages::Pages;
use super::recording::Watch;
use super::regions::Regions;
use super::store::Store;
use super::waiting::Waiting;
use crate::policy::IDLE_SWEEPS;
use crate::policy::budget::Budget;
use crate::policy::range::Follower;
use crate::sys::foreign::{Program, wait_for};
use crate::sys::mapping::Mapping;
use crate::sys::registers;
use crate::sys::spin::Spinner;
use crate::{ClearRange, Fatal, PAGE_SIZE, Protection, SetupError, Stats};

/// How long a wiped frame may wait for reuse before the wipe is flushed to DRAM.
const IDLE: Duration = Duration::from_millis(10);
/// The least and the most time between two looks at the keys.
const TICKS: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(1)];
/// Faults wait for these.
const REKEYS_PER_TICK: usize = 16;

/// The encrypted part of this process's address space.
pub struct Space {
    pub(super) program: Program,
    pub(super) regions: Regions,
    pub(super) pages: Pages,
    pub(super) frames: Frames,
    pub(super) store: Store,
    pub(super) kept: Kept,
    /// Pinned pages that the program has given up. Each is wiped once its pin has gone.
    pub(super) set_aside: Vec<usize>,
    /// Empty unless it is locked.
    pub(super) locked: Vec<LockedKeys>,
    pub(super) late: Latecomers,
    pub(super) headroom: Headroom,
    pub(super) request_page: Mapping,
    pub(super) waiting: Waiting,
    pub(super) watch: Watch,
    spinner: Spinner,
    pub(super) follower: Follower,
    pub(super) stats: Stats,
    pub(super) born: Instant,
    last_tick: Instant,
    last_sweep: Instant,
}

/// What [`Space::serve_until`] leaves to its caller.
pub enum Wake {
    /// A thread has touched the request page, and waits for [`Space::answer_request`].
    Request,
    /// The other descriptor is readable.
    Readable,
    /// Up to a second has passed.
    Tick,
}

impl Space {
    /// A space with no pages yet.
    pub fn new(program: Program, pages: impl Into<ClearRange>) -> Result<Self, SetupError> {
        let range = pages.into();
        let budget = Budget::for_a_process(range.least())?;
        let frames = Frames::new(program)?;
        let failed = SetupError::during("map the pager's pages");
        let request_page = Mapping::anonymous(1).map_err(&failed)?;
        frames.uffd.register(&request_page).map_err(&failed)?;
        let now = Instant::now();
        Ok(Self {
            program,
            regions: Regions::default(),
            pages: Pages::new(budget),
            frames,
            store: Store::new(Protection::default()),
            kept: Kept::default(),
            set_aside: Vec::new(),
            locked: Vec::new(),
            late: Latecomers::default(),
            headroom: Headroom::new(program).map_err(failed)?,
            request_page,
            waiting: Waiting::default(),
            watch: Watch::None,
            spinner: Spinner::default(),
            follower: Follower::new(range, Duration::ZERO),
            stats: Stats::default(),
            born: now,
            last_tick: now,
            last_sweep: now,
        })
    }

    /// Chooses how keys are kept, and when idle pages are sealed. Call it before any page is adopted.
    /// Without it, they are the defaults. A space has no arena file, and one way of paging.
    pub fn protect(&mut self, protection: Protection) -> Result<(), SetupError> {
        self.store.protect(protection)?;
        self.frames.start_holding(&self.store.protection.key_root)
    }

    /// The address of a page. To be heard, drop it with `MADV_DONTNEED_LOCKED` and then read it.
    pub fn request_page(&self) -> usize {
        self.request_page.as_ptr().expose_provenance()
    }

    /// Lets the thread that touched the request page go on.
    pub fn answer_request(&self) -> Result<(), Fatal> {
        let (uffd, page) = (&self.frames.uffd, &self.request_page);
        let answered = uffd.map_zeros(page).or_else(|_| uffd.wake(page, 0));
        answered.map_err(Fatal::during("answer a request"))
    }

    /// Answers faults and looks after the keys, until there is something for the caller to do.
    pub fn serve_until(&mut self, other: Option<BorrowedFd<'_>>) -> Result<Wake, Fatal> {
        let (failed, tick) = (Fatal::during("read the next fault"), self.tick());
        loop {
            let Some(left) = tick.checked_sub(self.last_tick.elapsed()) else {
                return self.keep_house().map(|()| Wake::Tick);
            };
            let has_work = !self.waiting.is_empty() && !self.is_locked();
            let timeout = match self.frames.needs_flush() {
                _ if has_work => Duration::ZERO,
                true => IDLE.min(left),
                false => left,
            };
            match self.wait(other, timeout).map_err(&failed)? {
                [_, true] => return Ok(Wake::Readable),
                [true, _] if self.take_faults()? => return Ok(Wake::Request),
                [false, _] if !has_work && self.frames.needs_flush() => {
                    self.frames.flush();
                    self.store.populate_ahead(self.pages.resident());
                }
                _ => {}
            }
            if !self.is_locked()
                && let Some(page) = self.waiting.pop()
            {
                // Its thread may have got the page with another's, and have unmapped it since.
                match self.regions.get(page) {
                    Some(traits) if !traits.is_plugin => self.answer(page)?,
                    _ => self.wake(page)?,
                }
            }
        }
    }

    /// Returns whether there are faults to read, and whether `other` is readable.
    fn wait(&mut self, other: Option<BorrowedFd<'_>>, timeout: Duration) -> io::Result<[bool; 2]> {
        let files = [
            (!self.is_locked()).then(|| self.frames.uffd.faults()),
            other,
        ];
        let glance = || {
            let ready = wait_for(files, Duration::ZERO)?;
            Ok(ready.contains(&true).then_some(ready))
        };
        let ready = (!timeout.is_zero()).then(|| self.spinner.find(glance).transpose());
        ready.flatten().unwrap_or_else(|| wait_for(files, timeout))
    }

    /// Queues the faults that have come. Returns whether a request is among them.
    fn take_faults(&mut self) -> Result<bool, Fatal> {
        let (addresses, mut has_request) = (self.frames.uffd.read_faults::<32>(), false);
        for address in addresses.map_err(Fatal::during("read the next fault"))? {
            let page = address / PAGE_SIZE;
            match self.regions.get(page) {
                _ if self.request_page.page_at(address).is_some() => has_request = true,
                Some(traits) if !traits.is_plugin => self.waiting.push(page),
                // These mappings change unseen, so they cannot wait.
                _ => self.answer(page)?,
            }
        }
        Ok(has_request)
    }

    fn answer(&mut self, page: usize) -> Result<(), Fatal> {
        let start = Instant::now();
        self.fault(page)?;
        let took = start.elapsed();
        self.stats.fault_nanoseconds += took.as_nanos().try_into().unwrap_or(0);
        self.grow_if_thrashing(took)?;
        self.keep_small_while_watching()?;
        (self.frames).renew_holds(self.pages.resident(), || self.pages.clear());
        self.top_up()
    }

    fn sweep_period(&self) -> Duration {
        let idle = self.store.protection.seal_idle_after;
        idle.map_or(Duration::MAX, |idle| idle / IDLE_SWEEPS.into())
    }

    fn tick(&self) -> Duration {
        let protection = &self.store.protection;
        let for_keys = protection.drop_keys_after.min(protection.rekey_after) / 4;
        for_keys.min(self.sweep_period()).clamp(TICKS[0], TICKS[1])
    }

    /// The work that time brings.
    fn keep_house(&mut self) -> Result<(), Fatal> {
        self.last_tick = Instant::now();
        registers::overwrite_own();
        if self.is_locked() {
            return self.finish_lock().map(drop);
        }
        self.wipe_unpinned()?;
        self.release_kept();
        if self.last_sweep.elapsed() >= self.sweep_period() {
            self.last_sweep = self.last_tick;
            let idle = self.pages.idle();
            self.seal_unless_kept(idle)?;
        }
        self.shrink_if_calm()?;
        let (age, mut scratch) = (self.born.elapsed(), self.frames.scratch());
        self.store.keep_house(age, REKEYS_PER_TICK, scratch.bytes())
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        let resident = self.pages.resident();
        let mut stats = Stats {
            pages: self.pages.budget().pages,
            resident,
            frames: resident + self.frames.free(),
            metadata_bytes: self.pages.metadata_bytes(),
            ..self.stats
        };
        self.follower.range.count_into(&mut stats);
        self.store.count_into(&mut stats);
        stats.exposed += self.late.exposed();
        stats
    }
}
