//! Learns which Clear pages are in use. Hits cause no fault, so the pager cannot see them.

use std::io;
use std::sync::atomic::Ordering;

use crate::Fatal;
use crate::region::engine::Engine;

/// A source of hits, such as KVM's dirty log.
///
/// After each report, the memory makes KVM drop its mappings of the pages, so that the next
/// access of any kind is logged. Reports only guide eviction: a wrong one costs time, never data.
pub trait Recency: Send {
    /// Calls `touched` with each page used since the last call.
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> io::Result<()>;
}

pub(crate) struct Sampler {
    source: Box<dyn Recency>,
    /// The count of faults at the last sample.
    sampled_at: u64,
    /// The hits so far, while somebody wants them.
    recorded: Option<Vec<u32>>,
}

impl Sampler {
    pub(crate) fn new(source: Box<dyn Recency>) -> Self {
        Self {
            source,
            sampled_at: 0,
            recorded: None,
        }
    }
}

impl Engine {
    /// Returns the hits that have been recorded, if they were, and goes on recording or does not.
    pub(crate) fn record_hits(&self, go_on: bool) -> Option<Vec<u32>> {
        let mut sampler = self.sampler.lock();
        std::mem::replace(&mut sampler.as_mut()?.recorded, go_on.then(Vec::new))
    }

    /// Tells the policy of the latest hits, if `interval` faults have passed since the last time.
    pub(crate) fn sample_recency(&self, interval: usize) -> Result<(), Fatal> {
        let mut slot = self.sampler.lock();
        let Some(sampler) = slot.as_mut() else {
            return Ok(());
        };
        let faults = self.counters.faults.load(Ordering::Relaxed);
        if faults - sampler.sampled_at < interval as u64 {
            return Ok(());
        }
        sampler.sampled_at = faults;

        let (mut hits, mut guessed) = (0, 0);
        let reported = sampler.source.report(&mut |page| {
            if page < self.pages.len() {
                guessed += u64::from(self.policy.lock().lists.touched(page));
                hits += 1;
                (sampler.recorded.iter_mut()).for_each(|pages| pages.extend(u32::try_from(page)));
            }
        });
        self.counters.hits_seen.fetch_add(hits, Ordering::Relaxed);
        (self.counters.prefetch_hits).fetch_add(guessed, Ordering::Relaxed);
        if reported.is_err() {
            // The policy works without reports.
            *slot = None;
            return Ok(());
        }
        self.uffd
            .drop_secondary_mappings(self.pool.mover.mapping())
            .map_err(Fatal::during("reset the record of hits"))
    }
}
