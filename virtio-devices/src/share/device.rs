//! The file system device as the guest sees it.

use rustix::io::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::backend::{Share, TAG_BYTES, take_own_umask};
use super::request::{self, Unsent};
use super::session::Session;
use crate::device::{Handler, Place, Turn};
use crate::fault::Fault;
use crate::link::Link;
use crate::{Counters, Device};

/// The one of high priority, and one for all other requests (5.11.2).
const QUEUES: usize = 2;

impl Device {
    /// A file system with the exports of `share`.
    pub fn share(share: &Share) -> Self {
        let mut config = share.tag.clone().into_bytes();
        config.resize(TAG_BYTES, 0);
        config.extend(1_u32.to_le_bytes());
        Self {
            kind: VIRTIO_ID_FS,
            features: 0,
            link: Link::new(config, &[]),
            queues: QUEUES,
            optional_queues: 0,
            counters: Counters::new(&["request_count"]),
            handler: Box::new(Files {
                session: Session::new(share),
                unsent: Default::default(),
                has_own_umask: false,
            }),
        }
    }
}

struct Files {
    session: Session,
    unsent: [Unsent; QUEUES],
    has_own_umask: bool,
}

impl Handler for Files {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        if !self.has_own_umask {
            take_own_umask()
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::PERM))?;
            self.has_own_umask = true;
        }
        let mut has_served = false;
        for (queue, unsent) in turn.queues.iter_mut().zip(&mut self.unsent) {
            let Some(mut chain) = queue.pop()? else {
                continue;
            };
            let served = request::serve(&mut self.session, queue.ram.memory(), &mut chain, unsent);
            if let Some(written) = queue.unless_locked(served)? {
                turn.counters.add("request_count", 1);
                queue.complete(&chain, written)?;
            }
            has_served = true;
        }
        Ok(has_served)
    }

    fn reset(&mut self) {
        self.unsent = Default::default();
        // Before that there is nothing to end, and an end would clear the umask of the process.
        if self.has_own_umask {
            self.session.end();
        }
    }

    fn places(&self) -> Option<Vec<Place<'_>>> {
        Some(self.session.share.places().collect())
    }
}
