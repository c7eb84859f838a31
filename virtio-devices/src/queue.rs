//! A live virtqueue, and the interrupt that announces its completions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use memory_backend::AccessError;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_VRING;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vmm_sys_util::eventfd::EventFd;

use crate::GuestRam;
use crate::chain::Chain;
use crate::device::Fault;

pub(crate) const QUEUE_SIZE: u16 = 256;

pub(crate) struct Interrupt {
    /// The InterruptStatus register.
    pub(crate) causes: AtomicU32,
    pub(crate) line: EventFd,
}

impl Interrupt {
    pub(crate) fn raise(&self, cause: u32) {
        self.causes.fetch_or(cause, SeqCst);
        // It fails only on a full counter, and then an interrupt is pending anyway.
        let _ = self.line.write(1);
    }
}

/// Touching a ring may fault, so callers hold no buffer while they call these methods.
pub(crate) struct Virtqueue {
    pub(crate) queue: Queue,
    pub(crate) ram: Arc<GuestRam>,
    pub(crate) interrupt: Arc<Interrupt>,
}

impl Virtqueue {
    /// The next chain. With none, the driver has been asked to notify us of the next.
    pub(crate) fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        let rings = self.ram.rings();
        let mut chain = self.queue.iter(rings)?.next();
        if chain.is_none() && self.queue.enable_notification(rings)? {
            chain = self.queue.iter(rings)?.next();
        }
        chain.map(|c| Chain::parse(c, &self.ram)).transpose()
    }

    /// Undoes the last [`Self::pop`].
    pub(crate) fn put_back(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// The outcome of serving the last chain, unless a lock of the memory cut that short. Then the
    /// chain is put back, and the next touch of the ring waits for the unlock.
    pub(crate) fn unless_locked<T>(
        &mut self,
        served: Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        if let Err(Fault::Memory(AccessError::Locked)) = served {
            self.put_back();
            return Ok(None);
        }
        served.map(Some)
    }

    pub(crate) fn complete(&mut self, chain: &Chain, written: usize) -> Result<(), Fault> {
        let rings = self.ram.rings();
        let written = u32::try_from(written).unwrap_or(u32::MAX);
        self.queue.add_used(rings, chain.head, written)?;
        if self.queue.needs_notification(rings)? {
            self.interrupt.raise(VIRTIO_MMIO_INT_VRING);
        }
        Ok(())
    }
}
