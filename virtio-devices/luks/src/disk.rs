//! Where the fields of a header lie on a disk (2.1), and how a disk is read.

use std::io;
use std::ops::Range;

/// The type of the tokens that hold a key slot's passphrase, wrapped with age.
pub const TOKEN_TYPE: &str = "cryptvmm-age";

pub(crate) const MAGIC: [&[u8; 8]; 2] = [b"LUKS\xba\xbe\0\x02", b"SKUL\xba\xbe\0\x02"];
/// The JSON follows this many bytes of binary fields.
pub(crate) const BINARY: usize = 4096;
pub(crate) const SIZE_AT: usize = 8;
pub(crate) const SEQUENCE_AT: usize = 16;
pub(crate) const LABEL: Range<usize> = 24..72;
pub(crate) const HASH: Range<usize> = 72..104;
pub(crate) const SALT: Range<usize> = 104..168;
pub(crate) const UUID_AT: usize = 168;
pub(crate) const SUBSYSTEM_AT: usize = 208;
pub(crate) const OFFSET_AT: usize = 256;
pub(crate) const CHECKSUM: Range<usize> = 448..512;
/// The most key slots, and the most tokens.
pub(crate) const MOST: u8 = 32;

/// The sizes that a copy may have. The second starts where the first ends.
pub(crate) fn sizes() -> impl Iterator<Item = usize> {
    (14..=22).map(|bits| 1 << bits)
}

/// A disk.
pub trait ReadAt {
    /// Its length in bytes.
    fn size(&self) -> u64;

    /// Fills `buffer`, which lies inside it.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let rest = usize::try_from(offset).ok().and_then(|at| self.get(at..));
        io::Read::read_exact(&mut rest.unwrap_or_default(), buffer)
    }
}

pub(crate) fn start_of(disk: &dyn ReadAt, offset: usize, most: usize) -> io::Result<Vec<u8>> {
    let left = disk.size().saturating_sub(offset as u64);
    let mut bytes = vec![0; usize::try_from(left).unwrap_or(most).min(most)];
    if !bytes.is_empty() {
        disk.read_at(&mut bytes, offset as u64)?;
    }
    Ok(bytes)
}
