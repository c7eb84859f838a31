//! The file of a disk that is far larger than its data. It is only as long as that data needs.

use std::io;
use std::ops::Range;

use memory_backend::PAGE_SIZE;
use memory_backend::host::OnDisk;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use super::image::{Image, Staging};

/// What the guest sees of a disk that grows. With its header it fits in a file of ext4.
pub const GROWING_CAPACITY: u64 = 15 << 40;
/// The file's length is a multiple of this.
pub const GROWTH_STEP: u64 = 16 << 20;

/// The record of the length never says more than the file has, wherever a power cut comes.
#[derive(Default)]
pub(super) struct Growth {
    /// The latest run of discarded bytes and of holes, in which nothing has been written since.
    discarded: Mutex<Range<u64>>,
}

impl Growth {
    /// Readies the file for a write that ends at `end`.
    pub(super) fn make_room(&self, image: &Image, end: u64) -> io::Result<()> {
        let mut discarded = self.discarded.lock();
        if end > discarded.start {
            *discarded = 0..0;
        }
        if end <= image.len() {
            return Ok(());
        }
        let len = (end + end / 16).next_multiple_of(GROWTH_STEP);
        let len = len.max(image.measure()?);
        image.set_len(len)?;
        OnDisk(&image.file).sync_data()?;
        record(image, len)
    }

    /// Gives these `bytes` of the file back to the host. It never gets shorter than `least`.
    pub(super) fn discard(&self, image: &Image, bytes: Range<u64>, least: u64) -> io::Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fallocate(&image.file, hole, bytes.start, bytes.end - bytes.start) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        let mut discarded = self.discarded.lock();
        let next_data = || seek(&image.file, SeekFrom::Data(discarded.end));
        let is_apart = discarded.is_empty()
            || discarded.end > bytes.start
            || next_data().map_or_else(|error| error != Errno::NXIO, |at| at < bytes.start);
        if is_apart {
            discarded.start = bytes.start;
        }
        discarded.end = bytes.end;
        let len = discarded.start.max(least).next_multiple_of(GROWTH_STEP);
        if len < image.len() && bytes.end >= image.measure()? {
            record(image, len)?;
            OnDisk(&image.file).sync_data()?;
            image.set_len(len)?;
        }
        Ok(())
    }
}

fn record(image: &Image, len: u64) -> io::Result<()> {
    let ((place, block), mut staging) = (luks::record_of_length(len), Staging::default());
    let aligned = staging.room(PAGE_SIZE);
    aligned.copy_from_slice(&block);
    image.write(aligned, place)
}
