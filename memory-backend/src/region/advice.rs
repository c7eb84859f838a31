//! Predicts the faults of the running workload at other sizes of Clear, and changes no size to do so.
//!
//! It samples hits far more often than the policy does, makes a trace of the samples, and replays
//! that at each size. The first half of the trace only warms the replay up. Faults slow the workload
//! down, so a rate is the faults of the second half over the time that it would then have taken.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::policy::budget::{Budget, min_clear_pages};
use crate::policy::{Replay, replay_in};
use crate::region::engine::Engine;
use crate::region::gate::IfLocked;
use crate::{AccessError, ActionError};

/// The pause between samples, unless they take longer themselves.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Watching ends early once the trace is this long.
const LONGEST_TRACE: usize = 4 << 20;
/// Seconds to open and map a page, for a memory that has yet to.
const USUAL_OPENING: f64 = 5e-6;
/// A size will do if it loses no more of the time than this, beyond what the largest loses.
const TOLERANCE: f64 = 0.03;

/// What other sizes of Clear would cost the workload that was watched.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Advice {
    /// The size that Clear had.
    pub pages: usize,
    /// The smallest of the sizes that is nearly as fast as any.
    pub recommended: usize,
    /// The different pages that were used.
    pub pages_seen: usize,
    /// For how long the workload was watched.
    pub watched: Duration,
    /// From the floor to a size that holds every page that was seen.
    pub sizes: Vec<Forecast>,
}

/// What one size of Clear would cost.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// The size.
    pub pages: usize,
    /// The rate of faults.
    pub faults_per_second: f64,
    /// The share of the time, from 0 to 1, that paging would take.
    pub time_lost: f64,
}

/// Why there is no [`Advice`].
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[non_exhaustive]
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

/// The totals at the end of one sample.
#[derive(Clone, Copy)]
struct Mark {
    accesses: usize,
    elapsed: Duration,
    sampling: Duration,
    faults: u64,
    prefetched: u64,
}

impl Engine {
    pub(crate) fn advise(&self, period: Duration) -> Result<Advice, AdviceError> {
        let _one_at_a_time = self.advising.try_lock().ok_or(AdviceError::Busy)?;
        let watched = self.watch(period);
        self.record_hits(false);
        let (trace, [middle, end]) = watched?;
        let mut seen = trace.clone();
        seen.sort_unstable();
        seen.dedup();
        if seen.is_empty() {
            return Err(AdviceError::Idle);
        }

        // Sealing a page costs about as much as opening it, and so does each way of a fault's trip
        // through the kernel. The soft fault of a sampled hit costs about a tenth.
        let opening = match self.counters.opened.load(Relaxed) {
            0 => USUAL_OPENING,
            pages => self.counters.opening_nanoseconds.load(Relaxed) as f64 / 1e9 / pages as f64,
        };
        let paging = |faults: f64, prefetched: f64| opening * (4.0 * faults + 2.0 * prefetched);
        let elapsed = (end.elapsed - middle.elapsed).as_secs_f64();
        let overhead = (end.sampling - middle.sampling).as_secs_f64()
            + (end.accesses - middle.accesses) as f64 * opening / 10.0
            + paging(
                (end.faults - middle.faults) as f64,
                (end.prefetched - middle.prefetched) as f64,
            );
        let running = (elapsed - overhead).max(elapsed / 20.0);

        let (policy, pages) = (
            self.policy.lock().lists.policy(),
            self.pool.usage().budget.pages,
        );
        let forecast = |budget: Budget| {
            let Replay {
                faults, prefetched, ..
            } = replay_in(policy, budget, self.pages.len(), &trace, middle.accesses);
            let lost = paging(faults as f64, prefetched as f64);
            Forecast {
                pages: budget.pages,
                faults_per_second: faults as f64 / (running + lost),
                time_lost: lost / (running + lost),
            }
        };
        let budgets = sizes(min_clear_pages(self.threads), pages, seen.len()).into_iter();
        let budgets = budgets.flat_map(|size| Budget::new(size, self.threads, self.pages.len()));
        let sizes: Vec<_> = budgets.map(forecast).collect();
        let least = sizes.iter().map(|size| size.time_lost).fold(1.0, f64::min);
        let enough = sizes.iter().find(|s| s.time_lost <= least + TOLERANCE);
        Ok(Advice {
            pages,
            recommended: enough.map_or(pages, |size| size.pages),
            pages_seen: seen.len(),
            watched: end.elapsed,
            sizes,
        })
    }

    /// The trace, and the marks at its middle and its end.
    fn watch(&self, period: Duration) -> Result<(Vec<u32>, [Mark; 2]), AdviceError> {
        // This one has all the hits since the last sample, however long ago that was.
        self.step(IfLocked::Fail, || self.sample_recency(0))?;
        self.record_hits(true);
        let (start, mut trace, mut middle) = (Instant::now(), Vec::new(), None);
        let (mut sampling, mut pause) = (Duration::ZERO, SHORTEST_PAUSE);
        loop {
            self.gate.sleep(pause);
            let before = Instant::now();
            self.step(IfLocked::Fail, || self.sample_recency(0))?;
            append(
                &mut trace,
                self.record_hits(true).ok_or(AdviceError::Blind)?,
            );
            (sampling, pause) = (
                sampling + before.elapsed(),
                before.elapsed().max(SHORTEST_PAUSE),
            );
            let mark = Mark {
                accesses: trace.len(),
                elapsed: start.elapsed(),
                sampling,
                faults: self.counters.faults.load(Relaxed),
                prefetched: self.counters.prefetched.load(Relaxed),
            };
            let is_past = |part| {
                mark.elapsed >= period / part || trace.len() >= LONGEST_TRACE / part as usize
            };
            match middle {
                Some(middle) if is_past(1) => return Ok((trace, [middle, mark])),
                None if is_past(2) => middle = Some(mark),
                _ => {}
            }
        }
    }
}

/// Adds one sample, whose order is unknown, to the trace. Long runs of pages are taken to have been
/// used in rising order, and the rest in an order that no prefetcher can learn.
fn append(trace: &mut Vec<u32>, mut sample: Vec<u32>) {
    const LONG: usize = 8;
    sample.sort_unstable();
    let runs = sample.chunk_by(|page, next| page + 1 >= *next);
    let blocks = runs.flat_map(|run| run.chunks(if run.len() < LONG { 1 } else { run.len() }));
    let (mut blocks, salt): (Vec<_>, _) = (blocks.collect(), trace.len() as u64);
    let mix = |value: u64| (value ^ value >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    blocks.sort_unstable_by_key(|block| mix(mix(salt << 32 | u64::from(block[0]))));
    trace.extend(blocks.into_iter().flatten());
}

/// Two to each doubling, and four to those around the `seen` pages, where the curve bends.
fn sizes(floor: usize, current: usize, seen: usize) -> Vec<usize> {
    let (mut sizes, mut size) = (vec![floor, current], floor);
    while size < floor + seen + seen / 8 {
        let step = (1 << size.ilog2()) / if 4 * size > seen { 4 } else { 2 };
        size = (size + 1).next_multiple_of(step);
        sizes.push(size);
    }
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
