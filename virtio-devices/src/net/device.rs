//! The network device as the guest sees it.

use std::os::fd::{AsFd, BorrowedFd};

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MAC;

use super::Tap;
use super::request::{self, Received};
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
        Self {
            kind: VIRTIO_ID_NET,
            features: 1 << VIRTIO_NET_F_MAC,
            config: mac.into(),
            queues: 2,
            handler: Box::new(Net {
                tap,
                is_out_of_buffers: false,
                is_gone: false,
            }),
        }
    }
}

struct Net {
    tap: Tap,
    /// Frames wait in the tap's own queue until the driver adds buffers and notifies us.
    is_out_of_buffers: bool,
    is_gone: bool,
}

impl Handler for Net {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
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
        (!self.is_out_of_buffers && !self.is_gone).then(|| self.tap.0.as_fd())
    }
}

impl Net {
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        for _ in 0..BURST {
            let Some(mut chain) = queue.pop()? else {
                self.is_out_of_buffers = true;
                break;
            };
            let received = request::receive(&self.tap, queue.ram.memory(), &mut chain);
            let Some(received) = queue.unless_locked(received)? else {
                break;
            };
            if let Received::Frame(len) = received {
                queue.complete(&chain, len)?;
                continue;
            }
            queue.put_back();
            if let Received::Gone(error) = received {
                tracing::warn!("a tap has gone, so the guest receives nothing more on it: {error}");
                self.is_gone = true;
            }
            break;
        }
        Ok(())
    }
}
