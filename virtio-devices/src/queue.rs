//! A live virtqueue, and the interrupt that announces its completions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use memory_backend::AccessError;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_VRING;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

use crate::GuestRam;
use crate::chain::Chain;
use crate::fault::Fault;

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
    /// The next chains, as far as [`Self::peek`] has read them. They are still the ring's, so they
    /// are no part of the device's state.
    pub(crate) peeked: VecDeque<Chain>,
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

    /// The next chain, if there is one already.
    pub(crate) fn pop_if_offered(&mut self) -> Result<Option<Chain>, Fault> {
        let chain = self.queue.iter(self.ram.rings())?.next();
        chain.map(|c| Chain::parse(c, &self.ram)).transpose()
    }

    /// Reads ahead until `peeked` has `room` writable bytes. Returns false if the driver has first to
    /// add more, of which it has been asked to notify us. Half a ring is always enough, as Linux may
    /// add no more before that is used. Do not mix it with [`Self::pop`].
    pub(crate) fn peek(&mut self, room: usize) -> Result<bool, Fault> {
        let mut have: usize = self.peeked.iter().map(|chain| chain.writable.len()).sum();
        let next = self.queue.next_avail();
        let mut ahead = u16::try_from(self.peeked.len()).unwrap_or(u16::MAX);
        while (have < room || ahead == 0) && ahead < self.queue.size() {
            self.queue.set_next_avail(next.wrapping_add(ahead));
            let chain = self.pop();
            self.queue.set_next_avail(next);
            let Some(chain) = chain? else {
                return Ok(ahead > 0 && ahead >= self.queue.size() / 2);
            };
            (have, ahead) = (have + chain.writable.len(), ahead + 1);
            self.peeked.push_back(chain);
        }
        Ok(true)
    }

    /// Completes the first of the peeked chains, one for each of `written`, so that the driver sees
    /// all of them or none (5.1.6.4.1).
    pub(crate) fn complete_peeked(&mut self, written: &[usize]) -> Result<(), Fault> {
        let (rings, queue) = (self.ram.rings(), &mut self.queue);
        let corrupt = |_| Fault::Driver("a corrupt ring");
        let (used, size, before) = (queue.used_ring(), queue.size(), queue.next_used());
        for (chain, &len) in self.peeked.drain(..written.len()).zip(written) {
            let at = GuestAddress(used + 4 + 8 * u64::from(queue.next_used() % size));
            let entry = [chain.head.into(), u32::try_from(len).unwrap_or(u32::MAX)];
            rings.write_obj(entry, at).map_err(corrupt)?;
            queue.set_next_used(queue.next_used().wrapping_add(1));
            queue.set_next_avail(queue.next_avail().wrapping_add(1));
        }
        let after = queue.next_used();
        (rings.store(after, GuestAddress(used + 2), SeqCst)).map_err(corrupt)?;
        // The driver wants to hear once the index has passed its `used_event` (2.7.7.2).
        let at = GuestAddress(queue.avail_ring() + 4 + 2 * u64::from(size));
        let event: u16 = rings.load(at, SeqCst).map_err(corrupt)?;
        if !queue.event_idx_enabled() || event.wrapping_sub(before) < after.wrapping_sub(before) {
            self.interrupt.raise(VIRTIO_MMIO_INT_VRING);
        }
        Ok(())
    }

    /// How many chains the driver has ever offered, modulo 2^16.
    pub(crate) fn offered(&self) -> Result<u16, Fault> {
        Ok(self.queue.avail_idx(self.ram.rings(), SeqCst)?.0)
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
        self.complete_all([(chain, written)])
    }

    /// With one interrupt at most.
    pub(crate) fn complete_all<'a>(
        &mut self,
        all: impl IntoIterator<Item = (&'a Chain, usize)>,
    ) -> Result<(), Fault> {
        let rings = self.ram.rings();
        for (chain, written) in all {
            let written = u32::try_from(written).unwrap_or(u32::MAX);
            self.queue.add_used(rings, chain.head, written)?;
        }
        if self.queue.needs_notification(rings)? {
            self.interrupt.raise(VIRTIO_MMIO_INT_VRING);
        }
        Ok(())
    }
}
