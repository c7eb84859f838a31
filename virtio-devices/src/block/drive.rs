//! The host's handle on a block device, whose disk can be changed while the guest runs.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Disk, DiskError};
use crate::RateLimiter;
use crate::link::Link;
use crate::queue::QUEUE_SIZE;

/// When the guest's writes are made durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    /// Whenever the host likes: the guest is offered no flush.
    Unsafe,
    /// When the guest flushes.
    #[default]
    Writeback,
}

/// The settings of a [`Drive`].
#[derive(Clone, Debug, Default)]
pub struct DriveOptions {
    /// The guest sees its first 20 bytes. Empty means none.
    pub serial: String,
    /// When writes are made durable.
    pub cache: Cache,
    /// Limits reads and writes together.
    pub limiter: RateLimiter,
}

/// The place of a [`Disk`]. Make one [`Device::drive`](crate::Device::drive) from it.
#[derive(Clone)]
pub struct Drive {
    disk: Arc<Mutex<Arc<Disk>>>,
    pub(super) options: DriveOptions,
    pub(super) link: Arc<Link>,
}

impl Drive {
    /// A drive with `disk` in it.
    pub fn new(disk: Disk, options: DriveOptions) -> Self {
        disk.announce();
        // A request's header and status take a descriptor each.
        let max_segments = u32::from(QUEUE_SIZE) - 2;
        let (capacity, no_size_max) = (disk.sectors().to_le_bytes(), [0; 4]);
        let config = [&capacity[..], &no_size_max, &max_segments.to_le_bytes()].concat();
        Self {
            disk: Arc::new(Mutex::new(Arc::new(disk))),
            options,
            link: Link::new(config, &[]),
        }
    }

    /// Puts in the disk at `path`, which may be the same one with a new size, and tells the guest.
    /// A request in hand ends on the old disk. After an error nothing has changed.
    pub fn swap(&self, path: &Path) -> Result<(), DiskError> {
        self.swap_with(path, Ok)
    }

    /// The same, and `prepare` may make another file an [encrypted](Disk::encrypted) disk. It must, if
    /// the one before was.
    pub fn swap_with(
        &self,
        path: &Path,
        prepare: impl FnOnce(Disk) -> Result<Disk, DiskError>,
    ) -> Result<(), DiskError> {
        let old = self.disk();
        let another = || prepare(Disk::open(path, old.read_only)?);
        let new = Arc::new(old.measured_again(path).unwrap_or_else(another)?);
        old.check_successor(&new)?;
        new.announce();
        let mut disk = self.disk.lock();
        *disk = new;
        self.link.change(0, &disk.sectors().to_le_bytes());
        Ok(())
    }

    /// Opens and locks each disk that is [unclaimed](Disk::open_unclaimed). After an error nothing
    /// has changed.
    pub fn claim_all<'a>(drives: impl IntoIterator<Item = &'a Self>) -> Result<(), DiskError> {
        let mut claimed = Vec::new();
        for (drive, old) in drives.into_iter().map(|drive| (drive, drive.disk())) {
            if !old.is_claimed {
                claimed.push((drive, old.claimed()?));
            }
        }
        for (drive, new) in claimed {
            new.announce();
            let mut disk = drive.disk.lock();
            if std::mem::replace(&mut *disk, Arc::new(new)).sectors() != disk.sectors() {
                drive.link.change(0, &disk.sectors().to_le_bytes());
            }
        }
        Ok(())
    }

    /// Makes all that the guest has written durable, as a snapshot needs. It waits for the disk.
    pub fn flush(&self) -> io::Result<()> {
        self.disk().flush()
    }

    /// Whether its disk is [encrypted](Disk::encrypted).
    pub fn is_encrypted(&self) -> bool {
        self.disk().encryption.is_some()
    }

    pub(super) fn disk(&self) -> Arc<Disk> {
        Arc::clone(&self.disk.lock())
    }
}
