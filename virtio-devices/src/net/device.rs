//! The network device as the guest sees it.

use std::os::fd::{AsFd, BorrowedFd};

use memory_backend::AccessError;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MAC;

use super::Tap;
use super::offload::{self, Offloads};
use super::request::{self, MAX_PACKET, Received};
use crate::Device;
use crate::device::{Fault, Handler, Turn};
use crate::queue::Virtqueue;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// Frames in each direction before the other has its turn.
const BURST: usize = 32;

impl Device {
    /// A network device on `tap`, with `mac` as the guest's address.
    pub fn net(tap: Tap, mac: [u8; 6]) -> Self {
        let offloads = if tap.has_headers { offload::OFFERED } else { 0 };
        Self {
            kind: VIRTIO_ID_NET,
            features: 1 << VIRTIO_NET_F_MAC | offloads,
            config: mac.into(),
            queues: 2,
            handler: Box::new(Net {
                tap,
                offloads: Offloads(0),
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
        if turn.input_is_ready {
            self.receive(&mut turn.queues[RECEIVE])?;
        }
        let queue = &mut turn.queues[TRANSMIT];
        for _ in 0..BURST {
            let Some(mut chain) = queue.pop()? else {
                return Ok(false);
            };
            let sent = request::transmit(&self.tap, queue.ram.memory(), &mut chain);
            if queue.unless_locked(sent)?.is_some() {
                queue.complete(&chain, 0)?;
            }
        }
        Ok(true)
    }

    fn input(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_out_of_buffers && !self.is_gone).then(|| self.tap.file.as_fd())
    }
}

impl Net {
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        // A frame's size is known only once it is read, so there must be room for any.
        let merges = self.offloads.merges_buffers();
        for _ in 0..BURST {
            if !queue.peek(if merges { MAX_PACKET } else { 0 })? {
                self.is_out_of_buffers = true;
                break;
            }
            match request::receive(&self.tap, self.offloads, queue.ram.memory(), &queue.peeked) {
                Ok(Received::Frame(len)) => {
                    let written: Vec<_> = request::shares(len, &queue.peeked).collect();
                    queue.complete_peeked(&written)?;
                }
                Ok(Received::Dropped) => {}
                Ok(Received::Nothing) => break,
                // To touch the ring again is to wait for the unlock.
                Err(Fault::Memory(AccessError::Locked)) => queue.peeked.clear(),
                Ok(Received::Gone(error)) => {
                    tracing::warn!(
                        "a tap has gone, so the guest receives nothing more on it: {error}"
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
