//! A VM's drives, and the place of each one's key in its memory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use virtio_devices::balloon::Discard;
use virtio_devices::block::{Cache, DiskError, Drive, DriveOptions};
use virtio_devices::{GuestRam, RateLimiter};

use crate::config::{CacheType, DiskConfig, DiskKeys};
use crate::disk::{Opened, unlock};
use crate::memory::Ram;

pub(crate) struct DriveHandle {
    pub(crate) drive: Drive,
    pub(crate) limiter: RateLimiter,
    /// Each disk that is put in takes the next of these, since the one before may still be in use.
    key_pages: Range<usize>,
    swaps: AtomicUsize,
    ram: Arc<GuestRam>,
    discard: Arc<dyn Discard>,
}

impl DriveHandle {
    pub(super) fn new(
        (config, opened): (&DiskConfig, Opened),
        limiter: RateLimiter,
        ram: &Ram,
        index: usize,
    ) -> Result<Self, DiskError> {
        let options = DriveOptions {
            serial: config.id.clone(),
            cache: match config.cache_type {
                CacheType::Unsafe => Cache::Unsafe,
                CacheType::Writeback => Cache::Writeback,
            },
            limiter: limiter.clone(),
        };
        let key_pages = ram.key_pages(index);
        let disk = opened.seal_key(key_pages.start, (ram.guest.memory(), &ram.discard))?;
        Ok(Self {
            drive: Drive::new(disk, options),
            limiter,
            key_pages,
            swaps: 0.into(),
            ram: Arc::clone(&ram.guest),
            discard: Arc::clone(&ram.discard),
        })
    }

    /// Puts in the disk at `path`, opened as at the start.
    pub(crate) fn swap(&self, path: &Path, keys: &DiskKeys) -> Result<(), DiskError> {
        let (_keys, swaps) = (keys.for_now(), self.swaps.load(Relaxed) + 1);
        let page = self.key_pages.start + swaps % self.key_pages.len();
        self.drive.swap_with(path, |disk| {
            let opened = unlock(disk, path, keys, false)?;
            let disk = opened.seal_key(page, (self.ram.memory(), &self.discard))?;
            self.swaps.store(swaps, Relaxed);
            Ok(disk)
        })
    }
}
