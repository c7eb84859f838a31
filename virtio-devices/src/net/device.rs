//! The network device as the guest sees it.
//!
//! Packets go round all the entries of the receive ring, which makes their buffers part of the
//! guest's working set. So that ring is short, and the page in which the next packet will start is
//! brought into Clear as a guess.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use memory_backend::AccessError;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MAC;

use super::offload::{self, Offloads};
use super::request::{self, Received, Sent};
use super::{HEADER, MAX_PACKET, Tap};
use crate::device::{Handler, Turn};
use crate::fault::Fault;
use crate::limiter::Throttle;
use crate::link::Link;
use crate::queue::Virtqueue;
use crate::{Counters, Device, RateLimiter};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// Frames in each direction before the other has its turn.
const BURST: usize = 32;
/// How long to wait for a stream that has no room, or only part of a frame.
const STREAM_DELAY: Duration = Duration::from_millis(2);
const COUNTERS: &[&str] = &[
    "rx_bytes_count",
    "rx_packets_count",
    "rx_rate_limiter_throttled",
    "tx_bytes_count",
    "tx_packets_count",
    "tx_rate_limiter_throttled",
];

impl Device {
    /// A network device on `tap`, with `mac` as the guest's address.
    pub fn net(tap: Tap, mac: [u8; 6]) -> Self {
        Self::limited_net(tap, mac, RateLimiter::default(), RateLimiter::default())
    }

    /// The same, with limits on the frames that the guest receives and on those that it sends.
    pub fn limited_net(tap: Tap, mac: [u8; 6], rx: RateLimiter, tx: RateLimiter) -> Self {
        let offloads = if tap.has_headers { offload::OFFERED } else { 0 };
        Self {
            kind: VIRTIO_ID_NET,
            features: 1 << VIRTIO_NET_F_MAC | offloads,
            link: Link::new(mac.into(), &[]),
            queues: 2,
            optional_queues: 0,
            counters: Counters::new(COUNTERS),
            handler: Box::new(Net {
                tap,
                offloads: Offloads(0),
                rx: Throttle::new(rx),
                tx: Throttle::new(tx),
                is_out_of_buffers: false,
                is_gone: false,
            }),
        }
    }
}

struct Net {
    tap: Tap,
    /// As the tap was last told.
    offloads: Offloads,
    rx: Throttle,
    tx: Throttle,
    /// Frames wait in the tap's own queue until the driver adds buffers and notifies us.
    is_out_of_buffers: bool,
    is_gone: bool,
}

impl Handler for Net {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let offloads = Offloads(turn.features & offload::OFFERED);
        if std::mem::replace(&mut self.offloads, offloads) != offloads {
            self.tap.set_offloads(offloads.for_tap());
        }
        self.is_out_of_buffers = false;
        (self.rx.timeout, self.tx.timeout) = (None, None);
        if turn.input_is_ready {
            self.receive(&mut turn.queues[RECEIVE], turn.counters)?;
        }
        let may_have_more = self.transmit(&mut turn.queues[TRANSMIT], turn.counters)?;
        Ok(self.receive_metadata(&mut turn.queues[RECEIVE])? || may_have_more)
    }

    fn input(&self) -> Option<BorrowedFd<'_>> {
        let must_wait = self.is_out_of_buffers || self.is_gone || self.rx.timeout.is_some();
        (!must_wait).then(|| self.tap.file.as_fd())
    }

    fn timeout(&self) -> Option<Duration> {
        let mmds = self.tap.mmds.as_ref().and_then(|mmds| mmds.timeout());
        [self.rx.timeout, self.tx.timeout, mmds]
            .into_iter()
            .flatten()
            .min()
    }

    fn reset(&mut self) {
        self.tap.mmds.iter_mut().for_each(|mmds| mmds.reset());
    }
}

impl Net {
    fn transmit(&mut self, queue: &mut Virtqueue, counters: &Counters) -> Result<bool, Fault> {
        for _ in 0..BURST {
            let Some(mut chain) = queue.pop()? else {
                return Ok(false);
            };
            if !self.tx.admits() {
                counters.add("tx_rate_limiter_throttled", 1);
                queue.put_back();
                return Ok(false);
            }
            let len = chain.readable.len().saturating_sub(HEADER);
            let sent = request::transmit(&mut self.tap, queue.ram.memory(), &mut chain);
            let sent = queue.unless_locked(sent)?;
            if sent == Some(Sent::NotYet) {
                self.tx.timeout = Some(STREAM_DELAY);
                queue.put_back();
                return Ok(false);
            }
            if sent == Some(Sent::ToHost) {
                self.tx.charge(len);
                counters.add("tx_packets_count", 1);
                counters.add("tx_bytes_count", len);
            }
            if sent.is_some() {
                queue.complete(&chain, 0)?;
            }
        }
        Ok(true)
    }

    /// As in Firecracker, no rate limit counts these frames. Returns whether more may be waiting.
    fn receive_metadata(&mut self, queue: &mut Virtqueue) -> Result<bool, Fault> {
        let Some(mmds) = &mut self.tap.mmds else {
            return Ok(false);
        };
        mmds.serve();
        let merges = self.offloads.merges_buffers();
        let mut has_moved = false;
        while let Some(len) = mmds.next_len()
            && queue.peek(if merges { HEADER + len } else { 0 })?
        {
            has_moved = true;
            match request::receive_metadata((mmds, len), queue.ram.memory(), &queue.peeked) {
                Ok(Received::Frame(len)) => {
                    let written: Vec<_> = request::shares(len, &queue.peeked).collect();
                    queue.complete_peeked(&written)?;
                }
                Ok(_) => {}
                Err(Fault::Memory(AccessError::Locked)) => queue.peeked.clear(),
                Err(fault) => return Err(fault),
            }
        }
        Ok(has_moved)
    }

    fn receive(&mut self, queue: &mut Virtqueue, counters: &Counters) -> Result<(), Fault> {
        // A frame's size is known only once it is read, so there must be room for any.
        let merges = self.offloads.merges_buffers();
        for _ in 0..BURST {
            if !self.rx.admits() {
                counters.add("rx_rate_limiter_throttled", 1);
                break;
            }
            if !queue.peek(if merges { MAX_PACKET } else { 0 })? {
                self.is_out_of_buffers = true;
                break;
            }
            queue
                .ram
                .expect_packet_in(queue.peeked[0].writable.ranges().cloned());
            match request::receive(&self.tap, self.offloads, queue.ram.memory(), &queue.peeked) {
                Ok(Received::Frame(len)) => {
                    self.rx.charge(len - HEADER);
                    counters.add("rx_packets_count", 1);
                    counters.add("rx_bytes_count", len - HEADER);
                    let written: Vec<_> = request::shares(len, &queue.peeked).collect();
                    queue.complete_peeked(&written)?;
                }
                Ok(Received::Dropped) => {}
                Ok(Received::Nothing) => break,
                Ok(Received::Soon) => {
                    self.rx.timeout = Some(STREAM_DELAY);
                    break;
                }
                // To touch the ring again is to wait for the unlock.
                Err(Fault::Memory(AccessError::Locked)) => queue.peeked.clear(),
                Ok(Received::Gone(error)) => {
                    let what = if self.tap.is_stream { "passt" } else { "a tap" };
                    tracing::warn!(
                        "{what} has gone, so the guest receives nothing more on it: {error}"
                    );
                    self.is_gone = true;
                    break;
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }
}
