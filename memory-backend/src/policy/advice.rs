//! Predicts the faults of the running workload at other sizes of Clear, and changes no size to do so.
//!
//! A trace is replayed at each size. Its first half only warms the replay up. Faults slow the workload
//! down, so a rate is the faults of the second half over the time that it would then have taken.
//!
//! A page that is first used in the second half is either new, as in a stream, or part of a longer
//! cycle. Unless many are new and had to be brought in, the work is taken to repeat, and the second half
//! also comes before the first.

use std::convert::Infallible;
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
pub struct Advice {
    /// The size that Clear had.
    pub pages: usize,
    /// The smallest of the sizes that is nearly as fast as any.
    pub recommended: usize,
    /// The different pages that were used.
    pub pages_seen: usize,
    /// Whether it had stopped using new pages. If not, a longer watch may find that it needs more.
    pub is_settled: bool,
    /// For how long the workload was watched.
    pub watched: Duration,
    /// From the floor to a size that holds every page that was seen.
    pub sizes: Vec<Forecast>,
}

/// What one size of Clear would cost.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Forecast {
    /// The size.
    pub pages: usize,
    /// The rate of faults.
    pub faults_per_second: f64,
    /// The share of the time, from 0 to 1, that paging would take.
    pub time_lost: f64,
}

impl Forecast {
    /// One with these fields.
    pub fn new(pages: usize, faults_per_second: f64, time_lost: f64) -> Self {
        Self {
            pages,
            faults_per_second,
            time_lost,
        }
    }
}

/// The pages that a watch has seen in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Seen {
    /// How many different ones.
    pub pages: usize,
    /// As [`Advice::is_settled`].
    pub is_settled: bool,
}

impl Advice {
    /// Asks for the `forecast` of each size worth knowing, from the `floor` up, and picks one.
    pub fn of<E>(
        seen: Seen,
        watched: Duration,
        [floor, current]: [usize; 2],
        forecast: impl FnMut(usize) -> Result<Forecast, E>,
    ) -> Result<Self, E> {
        let sizes = sizes(floor, current, seen.pages).into_iter().map(forecast);
        let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
        let least = sizes.iter().map(|size| size.time_lost).fold(1.0, f64::min);
        let enough = sizes.iter().find(|s| s.time_lost <= least + TOLERANCE);
        Ok(Self {
            pages: current,
            recommended: enough.map_or(current, |size| size.pages),
            pages_seen: seen.pages,
            is_settled: seen.is_settled,
            watched,
            sizes,
        })
    }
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
    pub(crate) is_a_process: bool,
    pub(crate) total_pages: usize,
    pub(crate) threads: usize,
    /// Seconds to open and map a page, if that has been measured.
    pub(crate) opening: Option<f64>,
}

/// A trace that is ready to be replayed.
pub(crate) struct Study {
    pub(crate) seen: Seen,
    trace: Vec<u32>,
    repeats: bool,
    /// Where its second half starts, and the seconds which that would take with no faults.
    middle: usize,
    running: f64,
    watched: Duration,
    setting: Setting,
}

impl Setting {
    /// Sealing a page costs about as much as opening it, and so does each way of a fault's trip
    /// through the kernel.
    fn paging(&self, faults: f64, prefetched: f64) -> f64 {
        self.opening.unwrap_or(USUAL_OPENING) * (4.0 * faults + 2.0 * prefetched)
    }
}

impl Study {
    /// Returns `None` if no page was used.
    pub(crate) fn new(Watched { trace, middle, end }: Watched, setting: Setting) -> Option<Self> {
        let mut is_seen = vec![false; setting.total_pages];
        let mut count_new = |part: &[u32]| {
            let is_new = |page: &&u32| !std::mem::replace(&mut is_seen[**page as usize], true);
            part.iter().filter(is_new).count()
        };
        let (first, second) = trace.split_at(middle.accesses);
        let (early, late) = (count_new(first), count_new(second));
        let [faults, prefetched] = [
            end.faults - middle.faults,
            end.prefetched - middle.prefetched,
        ];
        let seen = Seen {
            pages: early + late,
            is_settled: late <= early / 8,
        };

        // The soft fault of a sampled hit costs about a fortieth of a real one.
        let overhead = (end.sampling - middle.sampling).as_secs_f64()
            + setting.paging(
                second.len() as f64 / 40.0 + faults as f64,
                prefetched as f64,
            );
        let elapsed = (end.elapsed - middle.elapsed).as_secs_f64();
        (seen.pages > 0).then(|| Self {
            seen,
            trace,
            repeats: seen.is_settled || faults + prefetched < late as u64 / 2,
            middle: middle.accesses,
            running: (elapsed - overhead).max(elapsed / 20.0).max(1e-6),
            watched: end.elapsed,
            setting,
        })
    }

    /// Returns `None` for a size below the floor.
    pub(crate) fn forecast(&self, pages: usize) -> Option<Forecast> {
        let (setting, total) = (&self.setting, self.setting.total_pages);
        let budget = match setting.is_a_process {
            true => Budget::for_a_process(pages),
            false => Budget::new(pages, setting.threads, total),
        };
        let before = if self.repeats {
            &self.trace[self.middle..]
        } else {
            &[]
        };
        let (trace, warm_up) = (before.iter().chain(&self.trace), before.len() + self.middle);
        let Replay {
            faults, prefetched, ..
        } = replay_in(setting.policy, budget.ok()?, total, trace, warm_up);
        let lost = setting.paging(faults as f64, prefetched as f64);
        let time = self.running + lost;
        Some(Forecast::new(pages, faults as f64 / time, lost / time))
    }

    pub(crate) fn advice(&self, current: usize) -> Advice {
        let sizes = [min_clear_pages(self.setting.threads), current];
        let forecast = |pages| Ok::<_, Infallible>(self.forecast(pages).expect("it is no smaller"));
        let Ok(advice) = Advice::of(self.seen, self.watched, sizes, forecast);
        advice
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_cycle_that_fits_costs_nothing_and_a_stream_does() {
        let time_lost_now = |faults| {
            let mark = |part: u64| Mark {
                accesses: 4000 * usize::try_from(part).unwrap(),
                elapsed: Duration::from_secs(part),
                sampling: Duration::ZERO,
                faults: faults * part,
                prefetched: 0,
            };
            let (trace, middle, end) = ((0..8000).collect(), mark(1), mark(2));
            let setting = Setting {
                policy: Policy::Fifo,
                is_a_process: false,
                total_pages: 1 << 16,
                threads: 1,
                opening: None,
            };
            let study = Study::new(Watched { trace, middle, end }, setting).unwrap();
            assert!(!study.seen.is_settled);
            study.forecast(16_384).unwrap().time_lost
        };
        assert!(time_lost_now(0) < 0.001 && time_lost_now(4000) > 0.05);
    }
}
