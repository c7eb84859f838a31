//! What a device gives to the transport.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::Counters;
use crate::fault::Fault;
use crate::link::Link;
use crate::queue::Virtqueue;

/// A device, ready to be put behind an [`MmioTransport`](crate::MmioTransport).
pub struct Device {
    /// The device ID (5).
    pub(crate) kind: u32,
    /// The feature bits of this kind of device.
    pub(crate) features: u64,
    pub(crate) link: Arc<Link>,
    pub(crate) queues: usize,
    /// How many of the last queues a driver may leave unused.
    pub(crate) optional_queues: usize,
    pub(crate) counters: Counters,
    pub(crate) handler: Box<dyn Handler>,
}

/// A folder or a file of the host that a device opens files in, and whether it only reads.
pub type Place<'a> = (&'a File, bool);

/// The part of a device that runs on its worker thread.
pub(crate) trait Handler: Send {
    /// Does a bounded amount of work. Returns whether more may be waiting.
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault>;

    /// A descriptor whose becoming readable is a reason to process.
    fn input(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// How soon to process again, even if nothing else happens.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Forgets the driver, which has reset the device or broken it.
    fn reset(&mut self) {}

    /// The host's files that it opens, if it opens any.
    fn places(&self) -> Option<Vec<Place<'_>>> {
        None
    }
}

/// One call of [`Handler::process`].
pub(crate) struct Turn<'a> {
    pub(crate) queues: &'a mut [Virtqueue],
    /// The features that the driver accepted.
    pub(crate) features: u64,
    pub(crate) input_is_ready: bool,
    pub(crate) counters: &'a Counters,
}
