//! A VM's drives, and the place of each one's key in its memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use virtio_devices::balloon::Discard;
use virtio_devices::block::{Cache, Disk, DiskError, Drive, DriveOptions};
use virtio_devices::{GuestRam, RateLimiter};

use crate::config::{CacheType, DiskConfig, VmConfig};
use crate::disk::{Opened, unlock};
use crate::memory::Ram;

#[derive(Debug, thiserror::Error)]
#[error("its partition table is for sectors of {0} bytes, and this drive has sectors of {1}")]
struct OtherSectors(u32, u32);

pub(crate) struct DriveHandle {
    pub(crate) drive: Drive,
    pub(crate) limiter: RateLimiter,
    /// Each disk that is put in takes the next of these, since the one before may still be in use.
    /// The last is for a copy.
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
            sector_size: config
                .sector_size
                .or(opened.sector_size)
                .filter(|&size| size != 512),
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

    /// Seals the key of the disk that this one's is to be copied to.
    pub(crate) fn seal_for_a_copy(&self, copy: Opened) -> Result<Disk, DiskError> {
        copy.seal_key(self.key_pages.end - 1, (self.ram.memory(), &self.discard))
    }

    /// Puts in the disk of `config`, opened as at the start.
    pub(crate) fn swap(&self, config: &DiskConfig, vm: &VmConfig) -> Result<(), DiskError> {
        let (_keys, swaps) = (vm.disk_keys.for_now(), self.swaps.load(Relaxed) + 1);
        let page = self.key_pages.start + swaps % (self.key_pages.len() - 1);
        // What is in a placeholder now, the guest has not written.
        let was_empty = self.drive.disk().sectors() == 0;
        self.drive.swap_with(&config.path, |disk, is_same_file| {
            let guest_has_it = is_same_file && !was_empty;
            let (opened, ours) = (
                unlock(disk, (config, vm), guest_has_it)?,
                self.drive.sector_size(),
            );
            if let Some(its) = opened
                .sector_size
                .filter(|&its| its != ours && !guest_has_it)
            {
                return Err(DiskError::new(&config.path, OtherSectors(its, ours)));
            }
            let disk = opened.seal_key(page, (self.ram.memory(), &self.discard))?;
            self.swaps.store(swaps, Relaxed);
            Ok(disk)
        })
    }
}
