//! The faults of a program that is being watched.

use std::time::{Duration, Instant};

use crate::policy::advice::{Mark, Study};

/// Faults, and a lock, wait for each replay of it.
pub(super) const LONGEST_TRACE: usize = 1 << 19;

#[derive(Default)]
pub(super) enum Watch {
    #[default]
    None,
    Recording(Recording),
    Recorded(Study),
}

pub(super) struct Recording {
    pub(super) trace: Vec<u32>,
    pub(super) start: Instant,
    pub(super) period: Duration,
    /// The pager's time on faults, at the start.
    pub(super) nanoseconds: u64,
    pub(super) middle: Option<Mark>,
}

impl Recording {
    pub(super) fn mark(&self) -> Mark {
        Mark {
            accesses: self.trace.len(),
            elapsed: self.start.elapsed(),
            sampling: Duration::ZERO,
            faults: self.trace.len() as u64,
            prefetched: 0,
        }
    }

    pub(super) fn is_past(&self, part: u32) -> bool {
        self.start.elapsed() >= self.period / part
            || self.trace.len() >= LONGEST_TRACE / part as usize
    }
}
