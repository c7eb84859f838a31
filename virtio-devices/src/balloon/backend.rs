//! The host's side of the balloon: its handle, and the memory that it frees.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::{AccessError, EncryptedMemory, PlainMemory};
use parking_lot::Mutex;

use super::{ACTUAL, POISON, TARGET};
use crate::link::Link;

/// Firecracker's names for the statistics, in the order of their tags (5.5.6.3).
const NAMES: [&str; 10] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
];

/// A value for each tag that the guest gave.
pub(super) type Report = [Option<u64>; NAMES.len()];

/// Memory that can be freed a page at a time.
pub trait Discard: Send + Sync {
    /// Frees `pages`, which then read as zeros.
    fn discard(&self, pages: Range<usize>) -> Result<(), AccessError>;
}

impl Discard for EncryptedMemory {
    fn discard(&self, pages: Range<usize>) -> Result<(), AccessError> {
        Self::discard(self, pages)
    }
}

impl Discard for PlainMemory {
    fn discard(&self, pages: Range<usize>) -> Result<(), AccessError> {
        Self::discard(self, pages)
    }
}

/// The settings of a [`Balloon`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// How many pages of 4 KiB the guest is asked to give up.
    pub target_pages: u32,
    /// The guest may take pages back when it runs out.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for statistics. Zero means never.
    pub stats_interval: Duration,
    /// The guest reports memory that it has freed, without being asked.
    pub free_page_reporting: bool,
}

/// Why a balloon's setting cannot be changed.
#[derive(Debug, thiserror::Error)]
pub enum BalloonError {
    /// The statistics have a queue, which the driver sets up once.
    #[error("the balloon's statistics cannot be turned on or off once the guest has started")]
    StatisticsAreFixed,
}

/// A handle on a balloon. Make one [`Device::balloon`](crate::Device::balloon) from it.
#[derive(Clone)]
pub struct Balloon {
    /// But for the target, which is in the configuration space.
    options: Arc<Mutex<Options>>,
    pub(super) report: Arc<Mutex<Report>>,
    pub(super) link: Arc<Link>,
}

impl Balloon {
    /// An empty balloon.
    pub fn new(options: Options) -> Self {
        let mut config = options.target_pages.to_le_bytes().to_vec();
        config.resize(POISON + 4, 0);
        Self {
            options: Arc::new(Mutex::new(options)),
            report: Arc::default(),
            link: Link::new(config, &[ACTUAL, POISON]),
        }
    }

    /// The settings as they are now.
    pub fn options(&self) -> Options {
        Options {
            target_pages: self.link.field(TARGET),
            ..*self.options.lock()
        }
    }

    /// Asks the guest to make the balloon this large.
    pub fn set_target(&self, pages: u32) {
        self.link.change(TARGET, &pages.to_le_bytes());
    }

    /// Its size, by the guest's word.
    pub fn actual_pages(&self) -> u32 {
        self.link.field(ACTUAL)
    }

    /// Changes how often the guest is asked for statistics.
    pub fn set_stats_interval(&self, interval: Duration) -> Result<(), BalloonError> {
        let mut options = self.options.lock();
        if interval.is_zero() != options.stats_interval.is_zero() {
            return Err(BalloonError::StatisticsAreFixed);
        }
        options.stats_interval = interval;
        self.link.kick();
        Ok(())
    }

    /// The guest's last report, by Firecracker's names. Amounts of memory are in bytes.
    pub fn statistics(&self) -> Vec<(&'static str, u64)> {
        let named = NAMES.into_iter().zip(*self.report.lock());
        (named.filter_map(|(name, value)| Some((name, value?)))).collect()
    }
}
