//! Notices that the time goes on faults.

use std::fmt;
use std::time::{Duration, Instant};

use crate::Stats;

/// Longer than a boot thrashes for.
const SUSTAINED: Duration = Duration::from_secs(10);
/// The pager's share of the time. The work loses some three times as much.
const BUSY: f64 = 0.1;
/// The smallest most that is suggested: 128 MiB.
const WIDE_RANGE: usize = 32_768;

/// Follows a memory's counters.
#[derive(Default)]
pub struct Thrashing {
    last: Option<(Stats, Instant)>,
    streak: Duration,
}

/// How badly a memory thrashes and what would cure it, in words that follow "thrashing: ".
pub struct Thrash {
    faults_per_second: f64,
    stats: Stats,
}

impl fmt::Display for Thrash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Stats {
            pages, least_pages, ..
        } = self.stats;
        // Work that thrashes has often yet to touch most of its memory. Clear takes only what it needs.
        let so_far = pages + self.stats.crypt;
        let most = (2 * so_far).max(WIDE_RANGE).next_power_of_two();
        write!(
            out,
            "{:.0} faults a second, in a Clear of {pages} pages. With --clear-pages \
             {least_pages}..{most}, Clear would grow while the work needs it.",
            self.faults_per_second
        )
    }
}

impl Thrashing {
    /// Takes a reading, about one a second. Returns something once it has thrashed for long.
    pub fn observe(&mut self, new: Stats, now: Instant) -> Option<Thrash> {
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
        (self.streak >= SUSTAINED).then(|| Thrash {
            faults_per_second: (new.faults - old.faults) as f64 / elapsed.as_secs_f64(),
            stats: new,
        })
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
                    pages: 1024,
                    least_pages: 512,
                    crypt: 20_000,
                    ..Stats::default()
                };
                let now = start + Duration::from_secs(second);
                Some((second, thrashing.observe(stats, now)?.to_string()))
            })
        };
        let (second, words) = first_warning(300, 9).unwrap();
        assert!(words.starts_with("7 faults") && words.contains(" 512..65536,"));
        assert_eq!(second, 10);
        assert_eq!(first_warning(50, 9).or(first_warning(300, 0)), None);
    }
}
