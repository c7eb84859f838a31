//! Keeps a thread awake between faults, or requests, that come thick and fast.
//!
//! To wake a core that has halted can cost more than the rest of a fault. A spin pays only while the
//! other thread has a core of its own, so each that finds nothing doubles the pause before the next.
//!
//! Other ways were tried. A spin of 100 µs to 1 ms was no faster, since the time goes to waking the
//! faulting thread. Pinning a pager to its vCPU's core saves much on an idle host, but cores are
//! the operator's to give out. A pager in the idle class would starve on a busy host, while it
//! holds pages that a lock waits for. KVM's worker thread adds a tenth to a fault, and only a vCPU
//! that never halts avoids it.

use std::io;
use std::time::{Duration, Instant};

/// Enough for a thread on another core to wake up, and to fault again.
const LONGEST_SPIN: Duration = Duration::from_micros(40);
/// In waits.
const LONGEST_PAUSE: u32 = 1024;

/// One thread's record of whether its spins pay.
#[derive(Default)]
pub struct Spinner {
    /// The waits that are still to go without a spin.
    resting: u32,
    pause: u32,
}

impl Spinner {
    /// Calls `look` until it finds something, for a moment or not at all.
    pub fn find<T>(
        &mut self,
        mut look: impl FnMut() -> io::Result<Option<T>>,
    ) -> io::Result<Option<T>> {
        if self.resting > 0 {
            self.resting -= 1;
            return Ok(None);
        }
        let start = Instant::now();
        loop {
            // What turns up while another thread has this core would have woken a sleeper sooner.
            let (found, is_late) = (look()?, start.elapsed() > LONGEST_SPIN);
            if is_late {
                self.resting = self.pause;
                self.pause = (2 * self.pause + 1).min(LONGEST_PAUSE);
                return Ok(found);
            } else if found.is_some() {
                self.pause -= self.pause.div_ceil(8);
                return Ok(found);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spins_that_find_nothing_get_rare() {
        let (mut spinner, mut spins) = (Spinner::default(), 0);
        for _ in 0..10 * LONGEST_PAUSE {
            let mut has_looked = false;
            let look = || {
                has_looked = true;
                Ok(None::<()>)
            };
            assert!(spinner.find(look).unwrap().is_none());
            spins += u32::from(has_looked);
        }
        assert_eq!(spins, 19);
        assert_eq!(Spinner::default().find(|| Ok(Some(7))).unwrap(), Some(7));
    }
}
