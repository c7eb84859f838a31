//! What a VM keeps from one start of its guest to the next.

use std::time::{Duration, Instant};

use kvm_ioctls::VmFd;

use crate::config::VmConfig;
use crate::error::{During, Error};
use crate::snapshot::Chips;
use crate::vcpu::FreshVcpus;

/// A guest that ends sooner than this after a restart is in a loop.
const STABLE: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// What KVM held before any guest ran.
pub(crate) struct PowerOnState {
    pub(super) vcpus: FreshVcpus,
    pub(super) chips: Chips,
}

impl PowerOnState {
    /// `None` if the VM never restarts.
    pub(crate) fn of(
        config: &VmConfig,
        vm: &VmFd,
        vcpus: impl FnOnce() -> std::io::Result<FreshVcpus>,
    ) -> Result<Option<Self>, Error> {
        let read = || {
            let (vcpus, chips) = (vcpus()?, Chips::of(vm)?);
            std::io::Result::Ok(Self { vcpus, chips })
        };
        (config.can_restart().then(read).transpose()).during("read the machine's first state")
    }
}

/// What is known of the guest since it last started.
#[derive(Default)]
pub(crate) struct Life {
    /// From its reboot or panic until it runs again.
    pub(super) must_restart: bool,
    /// It has been asked to shut down, which most guests end with a reboot.
    pub(super) is_shutting_down: bool,
    pub(super) has_panicked: bool,
    pub(super) last_restart: Option<Instant>,
    pub(super) delay: Duration,
}

pub(super) fn next_delay(last: Duration, uptime: Option<Duration>) -> Duration {
    match uptime {
        Some(uptime) if uptime < STABLE => (last * 2).clamp(FIRST_DELAY, LONGEST_DELAY),
        _ => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_in_a_loop_up_to_a_minute_and_ends_with_it() {
        let mut delay = Duration::ZERO;
        let mut after = |seconds: Option<u64>| {
            delay = next_delay(delay, seconds.map(Duration::from_secs));
            delay.as_millis()
        };
        assert_eq!(
            [None, Some(1), Some(59), Some(0)].map(&mut after),
            [0, 500, 1000, 2000]
        );
        assert_eq!([Some(1); 20].map(&mut after)[19], 60_000);
        assert_eq!([Some(60), Some(1)].map(after), [0, 500]);
    }
}
