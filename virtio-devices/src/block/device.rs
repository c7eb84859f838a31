//! The block device as the guest sees it.

use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::Disk;
use super::request::{Failure, Request};
use crate::Device;
use crate::device::{Fault, Handler, Turn};
use crate::queue::QUEUE_SIZE;

const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;

impl Device {
    /// A block device on `disk`.
    pub fn block(disk: Disk) -> Self {
        // A request's header and status take a descriptor each.
        let max_segments = u32::from(QUEUE_SIZE) - 2;
        let (capacity, no_size_max) = (disk.sectors().to_le_bytes(), [0; 4]);
        Self {
            kind: VIRTIO_ID_BLOCK,
            features: FLUSH
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | u64::from(disk.read_only) << VIRTIO_BLK_F_RO,
            config: [&capacity[..], &no_size_max, &max_segments.to_le_bytes()].concat(),
            queues: 1,
            handler: Box::new(Block {
                disk,
                has_warned: false,
            }),
        }
    }
}

struct Block {
    disk: Disk,
    has_warned: bool,
}

impl Handler for Block {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let queue = &mut turn.queues[0];
        let Some(mut chain) = queue.pop()? else {
            return Ok(false);
        };
        let request = Request {
            disk: &self.disk,
            memory: queue.ram.memory(),
            // A driver that cannot ask for a flush gets one with every write (5.2.6.2).
            write_through: turn.features & FLUSH == 0,
        };
        let served = request.serve(&mut chain);
        let Some((written, failure)) = queue.unless_locked(served)? else {
            return Ok(true);
        };
        if let Some(Failure::Host(error)) = failure
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let name = self.disk.path.display();
            tracing::warn!("disk {name}: {error}; the guest gets an I/O error");
        }
        queue.complete(&chain, written)?;
        Ok(true)
    }
}
