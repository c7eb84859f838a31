//! The entropy device as the guest sees it.

use std::sync::Arc;
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::request;
use crate::device::{Handler, Turn};
use crate::fault::Fault;
use crate::limiter::Throttle;
use crate::{Counters, Device, RateLimiter};

const COUNTERS: &[&str] = &[
    "entropy_bytes",
    "entropy_event_count",
    "entropy_rate_limiter_throttled",
];

impl Device {
    /// A source of random bytes.
    pub fn entropy(limiter: RateLimiter) -> Self {
        Self {
            kind: VIRTIO_ID_RNG,
            features: 0,
            link: Arc::default(),
            queues: 1,
            optional_queues: 0,
            counters: Counters::new(COUNTERS),
            handler: Box::new(Entropy(Throttle::new(limiter))),
        }
    }
}

struct Entropy(Throttle);

impl Handler for Entropy {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let queue = &mut turn.queues[0];
        self.0.timeout = None;
        let Some(mut chain) = queue.pop()? else {
            return Ok(false);
        };
        if !self.0.admits() {
            turn.counters.add("entropy_rate_limiter_throttled", 1);
            queue.put_back();
            return Ok(false);
        }
        let served = request::serve(queue.ram.memory(), &mut chain);
        if let Some(len) = queue.unless_locked(served)? {
            self.0.charge(len);
            turn.counters.add("entropy_event_count", 1);
            turn.counters.add("entropy_bytes", len);
            queue.complete(&chain, len)?;
        }
        Ok(true)
    }

    fn timeout(&self) -> Option<Duration> {
        self.0.timeout
    }
}
