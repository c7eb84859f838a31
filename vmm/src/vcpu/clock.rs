//! Keeps the guest's clock right across a pause.
//!
//! kvmclock and the TSC both run on while the vCPUs stand still, so the guest just finds that time
//! has passed. But while the *host* sleeps only kvmclock runs, and many guests use the TSC.

use std::io;
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use rustix::time::{ClockId, clock_gettime};

use crate::arch::msr::{get_msrs, set_msrs};

const TSC: [u32; 1] = [0x10];
/// KVM takes a smaller step of the TSC for an attempt to synchronise vCPUs.
const SMALLEST_STEP: Duration = Duration::from_secs(2);

/// The time since the host's boot, its sleep included.
fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// The two clocks at one moment.
pub(super) struct Reading {
    tsc: u64,
    host: Duration,
}

impl Reading {
    pub(super) fn of(vcpu: &VcpuFd) -> io::Result<Self> {
        let [tsc] = get_msrs(vcpu, TSC)?;
        Ok(Self { tsc, host: now() })
    }

    /// Moves the TSC of each vCPU on by the time that it has missed since `self`, which is of the
    /// first. Then tells the guest that it was paused, so that its watchdogs stay quiet.
    pub(super) fn catch_up(&self, vcpus: &[&VcpuFd]) -> io::Result<()> {
        let Some(first) = vcpus.first() else {
            return Ok(());
        };
        let missed = self.missed_by(&Self::of(first)?, first.get_tsc_khz().unwrap_or(0));
        for vcpu in vcpus {
            if let Some(missed) = missed {
                let [tsc] = get_msrs(vcpu, TSC)?;
                set_msrs(vcpu, TSC, [tsc.wrapping_add(missed)])?;
            }
            // It fails for a guest that does not use kvmclock.
            let _ = vcpu.kvmclock_ctrl();
        }
        Ok(())
    }

    fn missed_by(&self, later: &Self, khz: u32) -> Option<u64> {
        let cycles = |time: Duration| time.as_micros() * u128::from(khz) / 1000;
        let elapsed = later.host.saturating_sub(self.host);
        let missed = cycles(elapsed).checked_sub(later.tsc.wrapping_sub(self.tsc).into())?;
        // Over a long pause the two clocks also drift apart a little, which is not a sleep.
        (missed > cycles(SMALLEST_STEP + elapsed / 2000)).then_some(missed.try_into().ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_that_the_host_slept_is_made_up() {
        const HZ: u64 = 3_000_000_000;
        let at = |host, running: u64| Reading {
            tsc: running * HZ,
            host: Duration::from_secs(host),
        };
        let missed = |later| at(100, 7).missed_by(&later, 3_000_000);
        assert_eq!(missed(at(700, 607)), None);
        assert_eq!(missed(at(700, 608)), None);
        assert_eq!(missed(at(700, 17)), Some(590 * HZ));
        assert_eq!(missed(at(1_000_100, 999_907)), None, "drift of 100 ppm");
        assert_eq!(at(100, 7).missed_by(&at(700, 17), 0), None);
    }
}
