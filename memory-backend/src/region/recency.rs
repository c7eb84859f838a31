//! Learns which Clear pages are in use. Hits cause no fault, so the pager cannot see them.
//!
//! KVM's dirty log can see them. `UFFDIO_WRITEPROTECT` with mode 0 makes KVM drop its mappings and
//! leaves the host's. KVM maps each page again at its next use, of any kind, and logs it. KVM does
//! not promise this: a lab test pins it, and the policy works without it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::clear::Clear;
use super::gate::Gated;
use crate::sys::sync::Mutex;
use crate::{Fatal, Stats};

/// A source of hits, such as KVM's dirty log.
///
/// After each report, the memory makes KVM drop its mappings of the pages, so that the next
/// access of any kind is logged. Reports only guide eviction: a wrong one costs time, never data.
pub trait Recency: Send {
    /// Calls `touched` with each page used since the last call.
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> io::Result<()>;
}

pub(super) struct Sampler {
    clear: Arc<Clear>,
    source: Mutex<Option<Source>>,
    hits: AtomicU64,
    /// The hits that bore out a guess.
    prefetch_hits: AtomicU64,
}

struct Source {
    recency: Box<dyn Recency>,
    /// The hits of the latest sample.
    hits: Vec<usize>,
    /// The count of faults at the last sample.
    sampled_at: u64,
    /// The hits so far, while somebody wants them.
    recorded: Option<Vec<u32>>,
}

impl Sampler {
    pub(super) fn new(clear: Arc<Clear>) -> Self {
        Self {
            clear,
            source: Mutex::default(),
            hits: AtomicU64::new(0),
            prefetch_hits: AtomicU64::new(0),
        }
    }

    pub(super) fn set_source(&self, recency: Option<Box<dyn Recency>>) {
        *self.source.lock() = recency.map(|recency| Source {
            recency,
            hits: Vec::new(),
            sampled_at: 0,
            recorded: None,
        });
    }

    /// Returns the hits that have been recorded, if they were, and goes on recording or does not.
    pub(super) fn record_hits(&self, go_on: bool) -> Option<Vec<u32>> {
        let mut source = self.source.lock();
        std::mem::replace(&mut source.as_mut()?.recorded, go_on.then(Vec::new))
    }

    /// Tells the policy of the latest hits, if `interval` faults have passed since the last time.
    pub(super) fn sample(&self, gated: Gated<'_>, interval: usize) -> Result<(), Fatal> {
        let mut place = self.source.lock();
        let Some(source) = place.as_mut() else {
            return Ok(());
        };
        let faults = self.clear.faults();
        if faults - source.sampled_at < interval as u64 {
            return Ok(());
        }
        source.sampled_at = faults;

        let mut guessed = 0;
        source.hits.clear();
        let reported = source.recency.report(&mut |page| {
            if page < self.clear.pages.len() {
                guessed += u64::from(self.clear.touched(page));
                source.hits.push(page);
                if let Some(recorded) = &mut source.recorded {
                    recorded.extend(u32::try_from(page));
                }
            }
        });
        self.hits.fetch_add(source.hits.len() as u64, Relaxed);
        self.prefetch_hits.fetch_add(guessed, Relaxed);
        if reported.is_err() {
            // The policy works without reports.
            *place = None;
            return Ok(());
        }
        source.hits.sort_unstable();
        self.clear.pool.drop_secondary_mappings(gated, &source.hits)
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.hits_seen = self.hits.load(Relaxed);
        stats.prefetch_hits = self.prefetch_hits.load(Relaxed);
    }
}
