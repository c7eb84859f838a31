//! What a transport and its worker both use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_CONFIG;
use vmm_sys_util::eventfd::EventFd;

use crate::Counters;
use crate::queue::{Interrupt, Virtqueue};

pub(crate) struct Shared {
    /// Locked for each turn, so a reset waits for the request in hand.
    pub(crate) live: Mutex<Option<Live>>,
    pub(crate) interrupt: Arc<Interrupt>,
    pub(crate) kick: EventFd,
    pub(crate) needs_reset: AtomicBool,
    /// The handler has yet to hear of a reset.
    pub(crate) was_reset: AtomicBool,
    pub(crate) is_paused: AtomicBool,
    pub(crate) stop: AtomicBool,
    pub(crate) counters: Counters,
}

/// A device between DRIVER_OK and the next reset.
pub(crate) struct Live {
    pub(crate) queues: Vec<Virtqueue>,
    pub(crate) features: u64,
}

impl Shared {
    pub(crate) fn kick(&self) {
        // It fails only on a full counter, and then the worker wakes anyway.
        let _ = self.kick.write(1);
    }

    /// Tells the driver that the device has stopped (2.1.2).
    pub(crate) fn fail(&self) {
        self.needs_reset.store(true, SeqCst);
        self.interrupt.raise(VIRTIO_MMIO_INT_CONFIG);
    }
}
