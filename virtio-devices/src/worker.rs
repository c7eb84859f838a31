//! The thread side of a device.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use crate::device::{Handler, Place, Turn};
use crate::fault::Fault;
use crate::shared::Shared;
use crate::sys::borrow_event;

/// Serves one device's queues. Give it a thread.
pub struct Worker {
    pub(crate) shared: Arc<Shared>,
    pub(crate) handler: Box<dyn Handler>,
    pub(crate) kind: u32,
    pub(crate) has_warned: bool,
}

impl Worker {
    /// Runs until [`MmioTransport::stop`](crate::MmioTransport::stop), or until the transport is
    /// dropped.
    pub fn run(mut self) -> io::Result<()> {
        let mut is_live = false;
        while !self.shared.stop.load(SeqCst) {
            let input_is_ready = self.wait(is_live)?;
            is_live = self.take_turn(input_is_ready);
        }
        Ok(())
    }

    /// Whether [`Self::run`] makes and accepts Unix sockets, and uses pipes and epoll.
    pub fn needs_sockets(&self) -> bool {
        self.kind == VIRTIO_ID_VSOCK
    }

    /// The only files that [`Self::run`] opens, if it opens any.
    pub fn places(&self) -> Option<Vec<Place<'_>>> {
        self.handler.places()
    }

    /// One turn of [`Self::run`], with no waiting, for a fuzzer that has no threads.
    #[cfg(feature = "fuzzing")]
    pub fn step(&mut self) {
        self.take_turn(true);
    }

    /// Returns whether the device is live, and not paused.
    fn take_turn(&mut self, input_is_ready: bool) -> bool {
        let mut live = self.shared.live.lock();
        if self.shared.is_paused.load(SeqCst) {
            return false;
        }
        if self.shared.was_reset.swap(false, SeqCst) {
            self.handler.reset();
        }
        let outcome = live.as_mut().map(|live| {
            self.handler.process(Turn {
                queues: &mut live.queues,
                features: live.features,
                input_is_ready,
                counters: &self.shared.counters,
            })
        });
        match outcome {
            Some(Ok(true)) => self.shared.kick(),
            Some(Err(fault)) => {
                *live = None;
                self.handler.reset();
                self.shared.fail();
                // Once, so that a guest cannot flood the log; and a wiped ring is not its doing.
                if !matches!(fault, Fault::Memory(_))
                    && !self.shared.stop.load(SeqCst)
                    && !std::mem::replace(&mut self.has_warned, true)
                {
                    tracing::warn!("a virtio device stopped until it is reset: {fault}");
                }
            }
            _ => {}
        }
        let is_live = live.is_some();
        MutexGuard::unlock_fair(live);
        is_live
    }

    /// Waits for a kick, input or the timeout, and returns whether there is input.
    fn wait(&self, is_live: bool) -> io::Result<bool> {
        let kick = borrow_event(&self.shared.kick);
        let input = self.handler.input().filter(|_| is_live);
        let mut waits =
            [kick, input.unwrap_or(kick)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let timeout = self.handler.timeout().filter(|_| is_live);
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        if !waits[0].revents().is_empty() {
            self.shared.kick.read()?;
        }
        Ok(input.is_some() && !waits[1].revents().is_empty())
    }
}
