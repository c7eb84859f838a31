//! The host's handle on a block device, whose disk can be changed while the guest runs.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::{Disk, DiskError};
use crate::RateLimiter;
use crate::link::Link;
use crate::queue::QUEUE_SIZE;

/// The offset of `max_discard_sectors` in the configuration space (5.2.4).
const DISCARD_LIMITS: usize = 36;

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
    /// The size of a sector that the guest is told, if it is not 512 bytes.
    pub sector_size: Option<u32>,
    /// Limits reads and writes together.
    pub limiter: RateLimiter,
}

/// The place of a [`Disk`]. Make one [`Device::drive`](crate::Device::drive) from it.
#[derive(Clone)]
pub struct Drive {
    disk: Arc<Mutex<Arc<Disk>>>,
    pub(super) options: DriveOptions,
    pub(super) link: Arc<Link>,
    pub(super) is_writing_plaintext: Arc<AtomicBool>,
}

impl Drive {
    /// A drive with `disk` in it.
    pub fn new(disk: Disk, options: DriveOptions) -> Self {
        disk.announce();
        // A request's header and status take a descriptor each.
        let max_segments = u32::from(QUEUE_SIZE) - 2;
        let (capacity, no_size_max) = (disk.sectors().to_le_bytes(), [0; 4]);
        let mut config = [&capacity[..], &no_size_max, &max_segments.to_le_bytes()].concat();
        if let Some(size) = options.sector_size {
            let no_geometry = [0; 4];
            config.extend([no_geometry, size.to_le_bytes()].concat());
        }
        if disk.takes_discards() {
            let (most_sectors, ranges, sectors_in_a_page) = (1_u32 << 22, 1, 8);
            config.resize(DISCARD_LIMITS, 0);
            config.extend(
                [most_sectors, ranges, sectors_in_a_page]
                    .map(u32::to_le_bytes)
                    .concat(),
            );
        }
        Self {
            disk: Arc::new(Mutex::new(Arc::new(disk))),
            options,
            link: Link::new(config, &[]),
            is_writing_plaintext: Arc::default(),
        }
    }

    /// Puts in the disk at `path`, which may be the same one with a new size, and tells the guest.
    /// A request in hand ends on the old disk. After an error nothing has changed.
    pub fn swap(&self, path: &Path) -> Result<(), DiskError> {
        self.swap_with(path, |disk, _| Ok(disk))
    }

    /// The same, and `prepare` may refuse a plain disk or make it [encrypted](Disk::encrypted). It
    /// must, if the one before was. It is told whether that is the file which the guest has already.
    pub fn swap_with(
        &self,
        path: &Path,
        prepare: impl FnOnce(Disk, bool) -> Result<Disk, DiskError>,
    ) -> Result<(), DiskError> {
        let old = self.disk();
        let new = Arc::new(match old.measured_again(path).transpose()? {
            Some(same) if same.encryption.is_some() => same,
            Some(same) => prepare(same, true)?,
            None => prepare(Disk::open(path, old.read_only)?, false)?,
        });
        old.check_successor(&new)?;
        new.announce();
        let mut disk = self.disk.lock();
        *disk = new;
        self.link.change(0, &disk.sectors().to_le_bytes());
        Ok(())
    }

    /// Makes its disk's file at least that long, and tells the guest.
    pub fn lengthen(&self, len: u64) -> io::Result<()> {
        let disk = self.disk();
        disk.lengthen(len)?;
        self.link.change(0, &disk.sectors().to_le_bytes());
        Ok(())
    }

    /// Opens and locks each disk that is [unclaimed](Disk::open_unclaimed), if `check` accepts it at
    /// its place among the `drives`. After an error nothing has changed.
    pub fn claim_all<'a>(
        drives: impl IntoIterator<Item = &'a Self>,
        check: impl Fn(usize, &Disk) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let mut claimed = Vec::new();
        for (index, drive) in drives.into_iter().enumerate() {
            let old = drive.disk();
            if !old.is_claimed {
                let new = old.claimed()?;
                check(index, &new)?;
                claimed.push((drive, new));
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

    /// Whether plaintext is on its way to the disk, in a buffer that no lock or wipe changes.
    pub fn is_writing_plaintext(&self) -> bool {
        self.is_writing_plaintext.load(SeqCst)
    }

    /// The size of a sector, as the guest is told it.
    pub fn sector_size(&self) -> u32 {
        self.options.sector_size.unwrap_or(512)
    }

    /// The disk that is in it now.
    pub fn disk(&self) -> Arc<Disk> {
        Arc::clone(&self.disk.lock())
    }
}
