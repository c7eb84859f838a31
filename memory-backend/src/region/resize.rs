//! Changes the size of Clear while the memory is in use: on request, or within a range.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::IfLocked;
use super::steps::Steps;
use crate::policy::budget::{BOUNCE_FRAMES, Budget};
use crate::policy::range::Follower;
use crate::sys::sync::{Mutex, sleep};
use crate::units::{BACK_OFF, MAX_RUN, PinWatch};
use crate::{AccessError, ClearRange, ResizeError};

pub(super) struct Resizer {
    steps: Steps,
    clear: Arc<Clear>,
    evictor: Arc<Evictor>,
    /// Held by the one resize in progress. True once a size has been chosen by request.
    is_chosen: Mutex<bool>,
    follower: Mutex<Follower>,
    born: Instant,
}

impl Resizer {
    pub(super) fn new(steps: Steps, clear: Arc<Clear>, evictor: Arc<Evictor>) -> Self {
        let range = clear.pool.usage().budget.pages.into();
        Self {
            steps,
            clear,
            evictor,
            is_chosen: Mutex::default(),
            follower: Mutex::new(Follower::new(range, Duration::ZERO)),
            born: Instant::now(),
        }
    }

    pub(super) fn range(&self) -> ClearRange {
        self.follower.lock().range
    }

    /// Returns once the bound of `range` holds.
    pub(super) fn choose(&self, range: ClearRange) -> Result<(), ResizeError> {
        let mut is_chosen = self.is_chosen.lock();
        self.enter(range).map(|()| *is_chosen = true)
    }

    /// The same, unless a size has been chosen: then it returns false, whatever is `wanted`.
    pub(super) fn adjust(
        &self,
        wanted: Result<ClearRange, ResizeError>,
    ) -> Result<bool, ResizeError> {
        let is_chosen = self.is_chosen.lock();
        if !*is_chosen {
            self.enter(wanted?)?;
        }
        Ok(!*is_chosen)
    }

    /// For a pager, whose last fault `took` so long. It waits for nothing.
    pub(super) fn grow_if_thrashing(&self, took: Duration) {
        let (usage, now) = (self.clear.pool.usage(), self.born.elapsed());
        let is_busy = self.follower.lock().is_busy_after(took, now);
        if is_busy
            && usage.budget.is_filled_by(usage.resident)
            && let Some(_alone) = self.is_chosen.try_lock()
            // Another pager may have been first.
            && self.pages() == usage.budget.pages
        {
            let larger = self.follower.lock().grown(usage.budget.pages, now);
            // It fails only after a wipe.
            let _ = larger.map(|pages| self.resize(pages));
        }
    }

    /// For the keeper, at each of its turns.
    pub(super) fn shrink_if_calm(&self) {
        let Some(_alone) = self.is_chosen.try_lock() else {
            return;
        };
        let (pages, used) = (self.pages(), self.clear.pool.usage().frames + BOUNCE_FRAMES);
        let smaller = self
            .follower
            .lock()
            .shrunk(pages, used, self.born.elapsed());
        // With the latest hits, the pages that leave are those out of use.
        if let Some(pages) = smaller
            && self.evictor.sample_hits().is_ok()
        {
            // A lock or a pin defeats it only for now.
            let _ = self.resize(pages);
        }
    }

    fn pages(&self) -> usize {
        self.clear.pool.usage().budget.pages
    }

    fn enter(&self, range: ClearRange) -> Result<(), ResizeError> {
        self.resize(range.nearest(self.pages()))?;
        *self.follower.lock() = Follower::new(range, self.born.elapsed());
        self.clear.pool.restart_peak();
        Ok(())
    }

    fn resize(&self, pages: usize) -> Result<(), ResizeError> {
        let budget = self.clear.pool.usage().budget;
        self.adopt(budget.resized(pages, self.clear.pages.len())?)
    }

    /// For one caller at a time.
    pub(super) fn adopt(&self, wanted: Budget) -> Result<(), ResizeError> {
        let before = self.clear.pool.usage().budget;
        self.clear.aim_at(wanted);
        let result = self.shrink_to(wanted.frames);
        let budget = if result.is_ok() { wanted } else { before };
        self.clear.aim_at(budget);
        self.clear.pool.set_budget(budget);
        result
    }

    /// Lowers the limit a batch at a time, so that faults are served all the while.
    fn shrink_to(&self, target: usize) -> Result<(), ResizeError> {
        let pool = &self.clear.pool;
        let (mut fewest, mut watch) = (usize::MAX, PinWatch::start());
        loop {
            let frames = pool.lower_limit(target, MAX_RUN);
            if self.steps.gate.is_shut() {
                return Err(ResizeError::Wiped);
            } else if frames <= target {
                return Ok(());
            } else if frames < fewest {
                (fewest, watch) = (frames, PinWatch::start());
            } else if watch.is_for_good() {
                return Err(ResizeError::Pinned);
            }
            let evicted = self.steps.run(IfLocked::Fail, |gated| {
                let evicted = self.evictor.evict(gated, pool.usage().budget.batch)?;
                pool.trim(gated).map(|()| evicted)
            });
            match evicted {
                Ok(0) => sleep(BACK_OFF),
                Err(AccessError::Locked) => return Err(ResizeError::Locked),
                _ => {}
            }
        }
    }
}
