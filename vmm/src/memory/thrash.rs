//! Tells the user, once, that the guest spends its time on faults.

use std::sync::Weak;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memory_backend::{EncryptedMemory, Stats};

const PERIOD: Duration = Duration::from_secs(1);
/// Longer than a boot thrashes for.
const SUSTAINED: Duration = Duration::from_secs(10);
/// The pager's share of the time. The guest loses some three times as much.
const BUSY: f64 = 0.1;

/// The body of a thread, which ends with the warning or with the memory.
pub(crate) fn watch(memory: &Weak<EncryptedMemory>) {
    let read = || Some((memory.upgrade()?.stats(), Instant::now()));
    let (mut before, mut streak) = (read(), Duration::ZERO);
    while let Some((old, then)) = before {
        sleep(PERIOD);
        let Some((new, now)) = read() else { return };
        streak = extend(streak, (&old, &new), now - then);
        if streak >= SUSTAINED {
            let rate = (new.faults - old.faults) as f64 / (now - then).as_secs_f64();
            return tracing::warn!(
                "the guest is thrashing: {rate:.0} faults a second, in a Clear of {} pages. \
                 `cryptvmm advise --api-sock PATH` shows what size it needs.",
                new.pages
            );
        }
        before = Some((new, now));
    }
}

/// A Clear that is only filling up evicts nothing, and a larger one would not help it.
fn extend(streak: Duration, (old, new): (&Stats, &Stats), elapsed: Duration) -> Duration {
    let paging = Duration::from_nanos(new.fault_nanoseconds - old.fault_nanoseconds);
    if paging > elapsed.mul_f64(BUSY) && new.evictions > old.evictions {
        streak + elapsed
    } else {
        Duration::ZERO
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_pager_that_evicts_keeps_a_streak_going() {
        let after = |milliseconds: u64, evictions| {
            let mut new = Stats::default();
            (new.fault_nanoseconds, new.evictions) = (milliseconds * 1_000_000, evictions);
            extend(3 * PERIOD, (&Stats::default(), &new), PERIOD).as_secs()
        };
        assert_eq!([after(300, 9), after(50, 9), after(300, 0)], [4, 0, 0]);
    }
}
