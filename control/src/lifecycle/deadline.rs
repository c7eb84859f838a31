//! The deadline for a ping. Its clock runs on while the host sleeps.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(super) struct Deadline {
    period: Duration,
    pinged: Duration,
}

fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Deadline {
    pub(super) fn after(period: Duration) -> Self {
        let pinged = now();
        Self { period, pinged }
    }

    pub(super) fn restart(&mut self) {
        self.pinged = now();
    }

    /// `None` for one that comes too late: a deadline that has passed holds until an unlock.
    pub(super) fn ping(&mut self) -> Option<()> {
        self.left().map(|_| self.restart())
    }

    /// `None` once it has passed.
    pub(super) fn left(&self) -> Option<Duration> {
        self.period.checked_sub(now().saturating_sub(self.pinged))
    }
}
