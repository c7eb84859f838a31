//! Predicts the faults of the running workload at other sizes of Clear, and changes no size to do so.
//!
//! It makes a trace of samples of hits, and replays that at each size. The first half of the trace
//! only warms the replay up. Faults slow the workload down, so a rate is the faults of the second half
//! over the time that it would then have taken.

use std::time::Duration;

use super::Policy;
use super::budget::{Budget, min_clear_pages};
use super::replay::{Replay, replay_in};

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

/// The totals at the end of one sample.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub(crate) accesses: usize,
    pub(crate) elapsed: Duration,
    pub(crate) sampling: Duration,
    pub(crate) faults: u64,
    pub(crate) prefetched: u64,
}

/// What was seen of a workload.
pub(crate) struct Watched {
    pub(crate) trace: Vec<u32>,
    pub(crate) middle: Mark,
    pub(crate) end: Mark,
}

/// The memory that it ran in.
pub(crate) struct Setting {
    pub(crate) policy: Policy,
    pub(crate) clear_pages: usize,
    pub(crate) total_pages: usize,
    pub(crate) threads: usize,
    /// Seconds to open and map a page, if that has been measured.
    pub(crate) opening: Option<f64>,
}

/// Returns `None` if no page was used.
pub(crate) fn advise(Watched { trace, middle, end }: Watched, setting: &Setting) -> Option<Advice> {
    let mut seen = trace.clone();
    seen.sort_unstable();
    seen.dedup();
    if seen.is_empty() {
        return None;
    }

    // Sealing a page costs about as much as opening it, and so does each way of a fault's trip
    // through the kernel. The soft fault of a sampled hit costs about a tenth.
    let opening = setting.opening.unwrap_or(USUAL_OPENING);
    let paging = |faults: f64, prefetched: f64| opening * (4.0 * faults + 2.0 * prefetched);
    let elapsed = (end.elapsed - middle.elapsed).as_secs_f64();
    let overhead = (end.sampling - middle.sampling).as_secs_f64()
        + (end.accesses - middle.accesses) as f64 * opening / 10.0
        + paging(
            (end.faults - middle.faults) as f64,
            (end.prefetched - middle.prefetched) as f64,
        );
    let running = (elapsed - overhead).max(elapsed / 20.0);

    let (pages, total, threads) = (setting.clear_pages, setting.total_pages, setting.threads);
    let forecast = |budget: Budget| {
        let Replay {
            faults, prefetched, ..
        } = replay_in(setting.policy, budget, total, &trace, middle.accesses);
        let lost = paging(faults as f64, prefetched as f64);
        Forecast {
            pages: budget.pages,
            faults_per_second: faults as f64 / (running + lost),
            time_lost: lost / (running + lost),
        }
    };
    let budgets = sizes(min_clear_pages(threads), pages, seen.len()).into_iter();
    let budgets = budgets.flat_map(|size| Budget::new(size, threads, total));
    let sizes: Vec<_> = budgets.map(forecast).collect();
    let least = sizes.iter().map(|size| size.time_lost).fold(1.0, f64::min);
    let enough = sizes.iter().find(|s| s.time_lost <= least + TOLERANCE);
    Some(Advice {
        pages,
        recommended: enough.map_or(pages, |size| size.pages),
        pages_seen: seen.len(),
        watched: end.elapsed,
        sizes,
    })
}

/// Adds one sample, whose order is unknown, to the trace. Long runs of pages are taken to have been
/// used in rising order, and the rest in an order that no prefetcher can learn.
pub(crate) fn append(trace: &mut Vec<u32>, mut sample: Vec<u32>) {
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
