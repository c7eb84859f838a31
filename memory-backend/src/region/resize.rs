//! Changes the size of Clear while the memory is in use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::evictor::{BACK_OFF, Evictor};
use super::gate::IfLocked;
use super::steps::Steps;
use crate::policy::budget::Budget;
use crate::sys::sync::{Mutex, sleep};
use crate::units::MAX_RUN;
use crate::{AccessError, ResizeError};

/// How long a shrink may make no progress before it is given up.
const PINNED_FOR_GOOD: Duration = Duration::from_secs(5);

pub(super) struct Resizer {
    steps: Steps,
    clear: Arc<Clear>,
    evictor: Arc<Evictor>,
    /// Held by the one resize in progress. True once a size has been chosen by request.
    is_chosen: Mutex<bool>,
}

impl Resizer {
    pub(super) fn new(steps: Steps, clear: Arc<Clear>, evictor: Arc<Evictor>) -> Self {
        Self {
            steps,
            clear,
            evictor,
            is_chosen: Mutex::default(),
        }
    }

    /// Returns once the bound of `wanted` holds.
    pub(super) fn choose(&self, wanted: Budget) -> Result<(), ResizeError> {
        let mut is_chosen = self.is_chosen.lock();
        self.resize(wanted).map(|()| *is_chosen = true)
    }

    /// The same, unless a size has been chosen: then it returns false, whatever is `wanted`.
    pub(super) fn adjust(&self, wanted: Result<Budget, ResizeError>) -> Result<bool, ResizeError> {
        let is_chosen = self.is_chosen.lock();
        if !*is_chosen {
            self.resize(wanted?)?;
        }
        Ok(!*is_chosen)
    }

    fn resize(&self, wanted: Budget) -> Result<(), ResizeError> {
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
        let (mut fewest, mut progress) = (usize::MAX, Instant::now());
        loop {
            let frames = pool.lower_limit(target, MAX_RUN);
            if self.steps.gate.is_shut() {
                return Err(ResizeError::Wiped);
            } else if frames <= target {
                return Ok(());
            } else if frames < fewest {
                (fewest, progress) = (frames, Instant::now());
            } else if progress.elapsed() > PINNED_FOR_GOOD {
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
