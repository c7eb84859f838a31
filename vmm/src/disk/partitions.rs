//! Finds the size of sector that a disk's partition table was made for.
//!
//! A table counts in sectors, and does not say how large they are. One that was made on the host
//! counts in those of dm-crypt or of the device, and one that a guest made in those that it was told.

use std::io;

use luks::{ReadAt, Xts};
use memory_backend::{PAGE_SIZE, Secret, scrubbed_deeply};
use virtio_devices::block::Disk;

use super::key::Key;

const GPT: &[u8] = b"EFI PART";
/// The type of the one partition in a GPT disk's MBR.
const PROTECTIVE: u8 = 0xEE;
/// Where fdisk, parted and their like put the first partition.
const FIRST_PARTITION: u64 = 1 << 20;

/// Either 512 or the larger size of the cipher's or the device's sectors. `None` if no table says.
pub(super) fn sector_size(disk: &Disk, key: Option<&Key>) -> io::Result<Option<u32>> {
    let of_device = || rustix::fs::ioctl_blksszget(disk.file()?).ok();
    let of_cipher = key.and_then(|key| key.layout.sector.try_into().ok());
    let offset = key.map_or(0, |key| key.layout.offset);
    let (large, len) = (
        of_cipher.or_else(of_device).unwrap_or(512),
        disk.size().saturating_sub(offset),
    );
    let mut start = Secret::new(2 * PAGE_SIZE)?;
    if len < start.len() as u64 {
        return Ok(None);
    }
    disk.read_at(&mut start, offset)?;
    scrubbed_deeply(|| {
        if let Some(Key { layout, bytes, .. }) = key {
            Xts::new(bytes, layout.sector).decrypt(&mut start, layout.first_tweak);
        }
        Ok([512, large]
            .into_iter()
            .find(|&size| has_table(&start, size, len)))
    })
}

/// Whether a disk of `len` bytes that begins with `start` has a table for sectors of `size`.
fn has_table(start: &[u8], size: u32, len: u64) -> bool {
    let entries = start[446..510].as_chunks::<16>().0.iter();
    let entries = entries.filter(|entry| entry[4] != 0);
    let bytes = |entry: &[u8; 16], at: usize| {
        u64::from(u32::from_le_bytes(std::array::from_fn(|byte| {
            entry[at + byte]
        }))) * u64::from(size)
    };
    if start[510..512] != [0x55, 0xAA] {
        false
    } else if entries.clone().any(|entry| entry[4] == PROTECTIVE) {
        start
            .get(size as usize..)
            .is_some_and(|second| second.starts_with(GPT))
    } else {
        entries.clone().map(|entry| bytes(entry, 8)).min() == Some(FIRST_PARTITION)
            && entries
                .clone()
                .all(|entry| bytes(entry, 8) + bytes(entry, 12) <= len)
    }
}
