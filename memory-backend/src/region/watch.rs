//! Samples hits far more often than the policy does, for [`Advice`] on the size of Clear.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::gate::IfLocked;
use super::pager::Pager;
use super::recency::Sampler;
use super::steps::Steps;
use crate::policy::advice::{Mark, Setting, Study, Watched, append};
use crate::sys::sync::Mutex;
use crate::{AccessError, ActionError, Advice};

/// The pause between samples, unless they take longer themselves.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Watching ends early once the trace is this long.
const LONGEST_TRACE: usize = 4 << 20;

/// Why there is no [`Advice`].
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum AdviceError {
    /// There is no [`Recency`](crate::Recency) source, or it has failed.
    #[error("hits in Clear cannot be seen here, so there is nothing to predict from")]
    Blind,
    /// Nothing was used.
    #[error("no page was used in that time: put the usual load on, and ask again")]
    Idle,
    /// Somebody else is watching.
    #[error("another request for advice is still watching")]
    Busy,
    /// The memory was locked or wiped meanwhile.
    #[error(transparent)]
    Memory(#[from] ActionError),
}

impl From<AccessError> for AdviceError {
    fn from(error: AccessError) -> Self {
        Self::Memory(error.into())
    }
}

pub(super) struct Watcher {
    steps: Steps,
    clear: Arc<Clear>,
    sampler: Arc<Sampler>,
    pager: Arc<Pager>,
    /// Held by the one request in progress.
    watching: Mutex<()>,
}

impl Watcher {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        sampler: Arc<Sampler>,
        pager: Arc<Pager>,
    ) -> Self {
        Self {
            steps,
            clear,
            sampler,
            pager,
            watching: Mutex::default(),
        }
    }

    pub(super) fn advise(&self, period: Duration, threads: usize) -> Result<Advice, AdviceError> {
        let _one_at_a_time = self.watching.try_lock().ok_or(AdviceError::Busy)?;
        let watched = self.watch(period);
        self.sampler.record_hits(false);
        let setting = Setting {
            policy: self.clear.policy(),
            is_a_process: false,
            total_pages: self.clear.pages.len(),
            threads,
            opening: self.pager.opening_time(),
        };
        let study = Study::new(watched?, setting).ok_or(AdviceError::Idle)?;
        Ok(study.advice(self.clear.pool.usage().budget.pages))
    }

    fn watch(&self, period: Duration) -> Result<Watched, AdviceError> {
        // This one has all the hits since the last sample, however long ago that was.
        self.sample()?;
        let (start, mut trace, mut middle) = (Instant::now(), Vec::new(), None);
        let (mut sampling, mut pause) = (Duration::ZERO, SHORTEST_PAUSE);
        loop {
            self.steps.gate.sleep(pause);
            let before = Instant::now();
            append(&mut trace, self.sample()?.ok_or(AdviceError::Blind)?);
            sampling += before.elapsed();
            pause = before.elapsed().max(SHORTEST_PAUSE);
            let end = Mark {
                accesses: trace.len(),
                elapsed: start.elapsed(),
                sampling,
                faults: self.clear.faults(),
                prefetched: self.clear.prefetched(),
            };
            let is_past =
                |part| end.elapsed >= period / part || trace.len() >= LONGEST_TRACE / part as usize;
            match middle {
                Some(middle) if is_past(1) => return Ok(Watched { trace, middle, end }),
                None if is_past(2) => middle = Some(end),
                _ => {}
            }
        }
    }

    /// The hits since the last call, unless it is the first or there is no source.
    fn sample(&self) -> Result<Option<Vec<u32>>, AccessError> {
        self.steps
            .run(IfLocked::Fail, |gated| self.sampler.sample(gated, 0))?;
        Ok(self.sampler.record_hits(true))
    }
}
