//! Resizes Clear when the boot's larger one ends, and to keep it a share of the pages in use.
//! It stops for good at the first resize by anybody else.

use std::sync::Weak;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use memory_backend::{ClearRange, EncryptedMemory, Stats, min_clear_pages};

use crate::config::VmConfig;
use crate::memory::thrash;

const PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct Sizer {
    boot: Duration,
    pages: ClearRange,
    share: Option<f64>,
    floor: usize,
}

impl Sizer {
    /// `None` if there is no Clear.
    pub(crate) fn new(config: &VmConfig) -> Option<Self> {
        let boot = config.boot_clear_pages.map(|_| config.boot_clear_for);
        config.encryption.then(|| Self {
            boot: boot.unwrap_or_default(),
            pages: config.clear_pages(),
            share: config.clear_share,
            floor: min_clear_pages(config.cpus),
        })
    }

    /// The body of a thread, which ends by itself.
    pub(crate) fn run(&self, memory: &Weak<EncryptedMemory>) {
        thread::scope(|scope| {
            // Without the thread there is only no warning.
            let watcher = thread::Builder::new().name("thrash".into());
            let _ = watcher.spawn_scoped(scope, || thrash::watch(memory));
            self.resize(memory);
        });
    }

    fn resize(&self, memory: &Weak<EncryptedMemory>) {
        let start = Instant::now();
        while let Some(memory) = memory.upgrade() {
            if start.elapsed() >= self.boot {
                let stats = memory.stats();
                let wanted = self.wanted(&stats);
                // A lock or a pin defeats it only for now.
                let has = ClearRange::new(stats.least_pages, stats.most_pages);
                match (has != Some(wanted)).then(|| memory.adjust(wanted)) {
                    Some(Ok(false) | Err(memory_backend::ResizeError::Wiped)) => return,
                    None if self.share.is_none() => return,
                    _ => {}
                }
            }
            drop(memory);
            sleep(PERIOD);
        }
    }

    fn wanted(&self, stats: &Stats) -> ClearRange {
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "a share"
        )]
        let of_those_in_use = |share| ((stats.crypt + stats.resident) as f64 * share) as usize;
        let pages = self.share.map(of_those_in_use).map(ClearRange::from);
        pages.unwrap_or(self.pages).at_least(self.floor)
    }
}
