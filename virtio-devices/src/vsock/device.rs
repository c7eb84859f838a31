//! The socket device as the guest sees it.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memory_backend::Memory;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use super::backend::Host;
use super::request::{self, HEADER, MAX_PAYLOAD};
use super::switch::Switch;
use super::{VsockError, check_cid};
use crate::chain::Chain;
use crate::device::{Handler, Turn};
use crate::fault::Fault;
use crate::link::Link;
use crate::queue::Virtqueue;
use crate::{Counters, Device};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const EVENTS: usize = 2;
/// Packets in each direction before the other has its turn.
const BURST: usize = 32;
/// The transport reset event is an ID of zero.
const EVENT: usize = 4;
/// How often, and for how long, to look whether the driver has dealt with that event.
const EVENT_POLL: Duration = Duration::from_millis(5);
const EVENT_PATIENCE: Duration = Duration::from_secs(30);
const COUNTERS: &[&str] = &[
    "rx_bytes_count",
    "rx_packets_count",
    "tx_bytes_count",
    "tx_packets_count",
    "conns_added",
    "conns_removed",
];

impl Device {
    /// A socket device for the guest `guest_cid`. Host programs connect to `listener`, and the guest
    /// connects to `<path>_<port>`. The process must ignore SIGPIPE, as Rust programs do.
    pub fn vsock(listener: UnixListener, path: &Path, guest_cid: u32) -> Result<Self, VsockError> {
        check_cid(guest_cid)?;
        let cid = u64::from(guest_cid);
        let (link, counters) = (
            Link::new(cid.to_le_bytes().into(), &[]),
            Counters::new(COUNTERS),
        );
        let host = Host::new(listener, path)?;
        Ok(Self {
            kind: VIRTIO_ID_VSOCK,
            features: 0,
            handler: Box::new(Vsock {
                cid,
                switch: Switch::new(host, Arc::clone(&link), counters.clone()),
                link: Arc::clone(&link),
                event_sent: None,
            }),
            link,
            queues: 3,
            optional_queues: 0,
            counters,
        })
    }
}

struct Vsock {
    cid: u64,
    switch: Switch,
    link: Arc<Link>,
    /// While a transport reset is with the driver: how many buffers it had offered, and when.
    event_sent: Option<(u16, Instant)>,
}

impl Handler for Vsock {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let may_receive = self.announce_restore(&mut turn.queues[EVENTS])?;
        self.switch.poll(turn.input_is_ready)?;
        let mut is_busy = self.transmit(&mut turn.queues[TRANSMIT], turn.counters)?;
        if may_receive {
            is_busy |= self.receive(&mut turn.queues[RECEIVE], turn.counters)?;
        }
        Ok(is_busy)
    }

    fn input(&self) -> Option<BorrowedFd<'_>> {
        Some(self.switch.host.epoll.as_fd())
    }

    fn timeout(&self) -> Option<Duration> {
        (self.event_sent.map(|_| EVENT_POLL)).or(self.switch.timeout())
    }

    fn reset(&mut self) {
        self.switch.reset();
        self.event_sent = None;
        self.link.was_restored.store(false, SeqCst);
    }
}

impl Vsock {
    /// Tells a restored guest that its connections are gone (5.10.6.7). It would drop new ones
    /// with them, so this returns false until it has given the event's buffer back.
    fn announce_restore(&mut self, queue: &mut Virtqueue) -> Result<bool, Fault> {
        if self.link.was_restored.load(SeqCst)
            && let Some(mut chain) = queue.pop()?
        {
            let stored = (queue.ram.memory().buffer(EVENT).map_err(Fault::from))
                .and_then(|mut event| chain.writable.store(&mut event, 0..EVENT));
            if queue.unless_locked(stored)?.is_none() {
                self.link.kick();
                return Ok(false);
            }
            self.link.was_restored.store(false, SeqCst);
            self.event_sent = Some((queue.offered()?, Instant::now()));
            queue.complete(&chain, EVENT)?;
        }
        if let Some((offered, since)) = self.event_sent
            && (queue.offered()? != offered || since.elapsed() > EVENT_PATIENCE)
        {
            self.event_sent = None;
        }
        Ok(self.event_sent.is_none())
    }

    fn transmit(&mut self, queue: &mut Virtqueue, counters: &Counters) -> Result<bool, Fault> {
        for _ in 0..BURST {
            let Some(mut chain) = queue.pop()? else {
                return Ok(false);
            };
            let taken = request::load(queue.ram.memory(), &mut chain, self.cid).map(|packet| {
                let (header, packet) = packet?;
                let payload = &packet[HEADER..][..header.len as usize];
                self.switch.take(header, payload);
                if packet.check().is_err() {
                    // A lock has wiped it on its way, and a stream cannot be mended.
                    self.switch.take(request::Header { op: 0, ..header }, &[]);
                }
                Some(payload.len())
            });
            if let Some(len) = queue.unless_locked(taken)? {
                counters.add("tx_packets_count", 1);
                counters.add("tx_bytes_count", len.unwrap_or(0));
                queue.complete(&chain, 0)?;
            }
        }
        Ok(true)
    }

    fn receive(&mut self, queue: &mut Virtqueue, counters: &Counters) -> Result<bool, Fault> {
        for _ in 0..BURST {
            let chain = self.switch.has_packets().then(|| queue.pop());
            let Some(mut chain) = chain.transpose()?.flatten() else {
                return Ok(false);
            };
            let filled = self.fill(queue.ram.memory(), &mut chain);
            match queue.unless_locked(filled)? {
                Some(Some(len)) => {
                    counters.add("rx_packets_count", 1);
                    counters.add("rx_bytes_count", len - HEADER);
                    queue.complete(&chain, len)?;
                }
                Some(None) => queue.put_back(),
                None => {}
            }
        }
        Ok(true)
    }

    /// Returns the bytes written to the chain, if there was a packet after all.
    fn fill(&mut self, memory: &dyn Memory, chain: &mut Chain) -> Result<Option<usize>, Fault> {
        let room = chain.writable.len().min(HEADER + MAX_PAYLOAD);
        if room <= HEADER {
            return Err(Fault::Driver("a vsock buffer with no room for a payload"));
        }
        let mut packet = memory.buffer(room)?;
        let Some(header) = self.switch.prepare(&mut packet[HEADER..]) else {
            return Ok(None);
        };
        let len = request::store(&header, &mut packet, chain, self.cid)?;
        self.switch.commit(&header, &mut packet[HEADER..]);
        Ok(Some(len))
    }
}
