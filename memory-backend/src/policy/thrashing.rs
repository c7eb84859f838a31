//! Notices that the time goes on faults.

use std::time::{Duration, Instant};

use crate::Stats;

/// Longer than a boot thrashes for.
const SUSTAINED: Duration = Duration::from_secs(10);
/// The pager's share of the time. The work loses some three times as much.
const BUSY: f64 = 0.1;

/// Follows a memory's counters.
#[derive(Default)]
pub struct Thrashing {
    last: Option<(Stats, Instant)>,
    streak: Duration,
}

impl Thrashing {
    /// Takes a reading, about one a second. Returns the faults a second once it has thrashed for long.
    pub fn observe(&mut self, new: Stats, now: Instant) -> Option<f64> {
        let (old, then) = self.last.replace((new, now))?;
        let elapsed = now - then;
        let paging = Duration::from_nanos(new.fault_nanoseconds - old.fault_nanoseconds);
        // A Clear that is only filling up evicts nothing, and a larger one would not help it.
        let goes_on = paging > elapsed.mul_f64(BUSY) && new.evictions > old.evictions;
        self.streak = if goes_on {
            self.streak + elapsed
        } else {
            Duration::ZERO
        };
        (self.streak >= SUSTAINED).then(|| (new.faults - old.faults) as f64 / elapsed.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_pager_that_evicts_for_ten_seconds_thrashes() {
        let first_warning = |milliseconds: u64, evictions: u64| {
            let (mut thrashing, start) = (Thrashing::default(), Instant::now());
            (0..30).find_map(|second| {
                let stats = Stats {
                    faults: 7 * second,
                    fault_nanoseconds: second * milliseconds * 1_000_000,
                    evictions: second * evictions,
                    ..Stats::default()
                };
                let now = start + Duration::from_secs(second);
                thrashing.observe(stats, now).map(|rate| (second, rate))
            })
        };
        assert_eq!(first_warning(300, 9), Some((10, 7.0)));
        assert_eq!([first_warning(50, 9), first_warning(300, 0)], [None; 2]);
    }
}
