//! The deadline for a ping. Its clock runs on while the host sleeps.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time by which the next ping must come.
pub struct Deadline {
    period: Duration,
    pinged: Duration,
}

fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Deadline {
    /// One `period` from now, and from each ping.
    pub fn after(period: Duration) -> Self {
        let pinged = now();
        Self { period, pinged }
    }

    /// For an unlock.
    pub fn restart(&mut self) {
        self.pinged = now();
    }

    /// `None` for one that comes too late: a deadline that has passed holds until an unlock.
    pub fn ping(&mut self) -> Option<()> {
        self.left().map(|_| self.restart())
    }

    /// `None` once it has passed.
    pub fn left(&self) -> Option<Duration> {
        self.period.checked_sub(now().saturating_sub(self.pinged))
    }
}
