//! The balloon as the guest sees it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memory_backend::PAGE_SIZE;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Balloon, Discard, POISON, request};
use crate::chain::Chain;
use crate::device::{Handler, Turn};
use crate::fault::Fault;
use crate::queue::Virtqueue;
use crate::{Counters, Device, GuestRam};

const STATISTICS: u64 = 1 << 1;
const DEFLATE_ON_OOM: u64 = 1 << 2;
/// Linux reports nothing without it, if it clears or poisons the pages that it frees.
const PAGE_POISON: u64 = 1 << 4;
const REPORTING: u64 = 1 << 5;
const COUNTERS: &[&str] = &[
    "inflate_count",
    "deflate_count",
    "stats_updates_count",
    "free_page_report_count",
    "free_page_report_freed",
];

impl Device {
    /// The device of `balloon`. `memory` must be the one that the guest's RAM is laid over.
    pub fn balloon(balloon: &Balloon, memory: Arc<dyn Discard>) -> Self {
        let options = balloon.options();
        let features = [
            (!options.stats_interval.is_zero(), STATISTICS),
            (options.deflate_on_oom, DEFLATE_ON_OOM),
            (options.free_page_reporting, REPORTING | PAGE_POISON),
        ];
        Self {
            kind: VIRTIO_ID_BALLOON,
            features: (features.iter().filter(|(is_on, _)| *is_on))
                .map(|(_, bits)| bits)
                .sum(),
            link: Arc::clone(&balloon.link),
            queues: 4,
            optional_queues: 2,
            counters: Counters::new(COUNTERS),
            handler: Box::new(Inflator {
                balloon: balloon.clone(),
                memory,
                reported: None,
            }),
        }
    }
}

struct Inflator {
    balloon: Balloon,
    memory: Arc<dyn Discard>,
    /// When the statistics that are in their queue were read.
    reported: Option<Instant>,
}

impl Handler for Inflator {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let (counters, mut queues) = (turn.counters, turn.queues.iter_mut());
        // A queue whose feature is not in use takes no number.
        let mut next = |needs: u64| (turn.features & needs == needs).then(|| queues.next())?;
        let (inflate, deflate) = (next(0), next(0));
        let (statistics, reports) = (next(STATISTICS), next(REPORTING));

        let mut is_busy = serve(inflate, |ram, chain| {
            request::inflate(ram, &*self.memory, chain)?;
            counters.add("inflate_count", 1);
            Ok(())
        })?;
        is_busy |= serve(deflate, |_, _| {
            counters.add("deflate_count", 1);
            Ok(())
        })?;
        is_busy |= serve(reports, |_, chain| {
            // A guest that poisons free pages checks them later, and zeros would fail (5.5.6.7).
            if turn.features & PAGE_POISON == 0 || self.balloon.link.field(POISON) == 0 {
                let pages = request::report_free(&*self.memory, chain)?;
                counters.add("free_page_report_freed", pages * PAGE_SIZE);
            }
            counters.add("free_page_report_count", 1);
            Ok(())
        })?;
        if let Some(queue) = statistics {
            is_busy |= self.poll_statistics(queue, counters)?;
        }
        Ok(is_busy)
    }

    fn timeout(&self) -> Option<Duration> {
        let interval = self.balloon.options().stats_interval;
        Some(interval.saturating_sub(self.reported?.elapsed()))
    }

    fn reset(&mut self) {
        self.reported = None;
    }
}

impl Inflator {
    /// Completing the driver's buffer asks for a new report. Until then it is left in the ring, so
    /// that a lock or a snapshot has no request to keep.
    fn poll_statistics(
        &mut self,
        queue: &mut Virtqueue,
        counters: &Counters,
    ) -> Result<bool, Fault> {
        if self.timeout().is_some_and(|left| !left.is_zero()) {
            return Ok(false);
        }
        let is_due = self.reported.take().is_some();
        let Some(mut chain) = queue.pop()? else {
            return Ok(false);
        };
        if is_due {
            queue.complete(&chain, 0)?;
            return Ok(true);
        }
        let report = request::statistics(&queue.ram, &mut chain);
        if let Some(report) = queue.unless_locked(report)? {
            queue.put_back();
            *self.balloon.report.lock() = report;
            self.reported = Some(Instant::now());
            counters.add("stats_updates_count", 1);
        }
        Ok(true)
    }
}

/// Serves the next chain, and returns whether there was one.
fn serve(
    queue: Option<&mut Virtqueue>,
    request: impl FnOnce(&GuestRam, &mut Chain) -> Result<(), Fault>,
) -> Result<bool, Fault> {
    let Some(queue) = queue else {
        return Ok(false);
    };
    let Some(mut chain) = queue.pop()? else {
        return Ok(false);
    };
    let served = request(&queue.ram, &mut chain);
    if queue.unless_locked(served)?.is_some() {
        queue.complete(&chain, 0)?;
    }
    Ok(true)
}
