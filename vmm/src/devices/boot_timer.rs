//! Firecracker's boot timer: the guest writes one byte when it is ready, and the time is logged.

use std::sync::Once;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::layout::BOOT_TIMER;

const READY: u8 = 123;

pub(crate) struct BootTimer {
    start: Instant,
    start_on_cpu: Duration,
    /// So that a guest cannot flood the log.
    logged: Once,
}

impl BootTimer {
    pub(crate) fn start() -> Self {
        Self {
            start: Instant::now(),
            start_on_cpu: time_on_cpu(),
            logged: Once::new(),
        }
    }

    pub(crate) fn write(&self, address: u64, data: &[u8]) {
        if data == [READY] && BOOT_TIMER.contains(&address) {
            self.logged.call_once(|| {
                let on_cpu = time_on_cpu().saturating_sub(self.start_on_cpu);
                let (us, cpu_us) = (self.start.elapsed().as_micros(), on_cpu.as_micros());
                let (ms, cpu_ms) = (us / 1000, cpu_us / 1000);
                // Launchers search the log for this form.
                tracing::info!(
                    "Guest-boot-time = {us:>6} us {ms} ms, {cpu_us:>6} CPU us {cpu_ms} CPU ms"
                );
            });
        }
    }
}

fn time_on_cpu() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}
