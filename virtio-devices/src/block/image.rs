//! A raw image or a block device: a locked file, read and written past the page cache.

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memory_backend::PAGE_SIZE;
use memory_backend::host::OnDisk;
use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, fstatfs, statx};

use super::problem::Problem;
use super::{SECTOR, claim};

/// Image formats that would boot as garbage, by their first bytes.
const FORMATS: [(&[u8], &str); 8] = [
    (b"QFI\xfb", "qcow2"),
    (b"KDMV", "vmdk"),
    (b"# Disk DescriptorFile", "vmdk"),
    (b"vhdxfile", "vhdx"),
    (b"conectix", "vhd"),
    (b"<<< Oracle VM VirtualBox Disk Image", "vdi"),
    (b"<<< QEMU VM Virtual Disk Image", "vdi"),
    (b"QED\0", "qed"),
];

/// File systems that accept `O_DIRECT`, and keep data in RAM even so. btrfs does for a file with
/// checksums or compression, and ZFS for what is not a whole record, or for all before its 2.3.
const CACHING: [i64; 3] = [libc::TMPFS_MAGIC, libc::BTRFS_SUPER_MAGIC, ZFS_MAGIC];
const ZFS_MAGIC: i64 = 0x2FC1_2FC1;

pub(super) struct Image {
    pub(super) file: File,
    /// In bytes, with any part of a sector at the end.
    len: AtomicU64,
    /// What direct I/O needs, if the file has that.
    pub(super) direct_alignment: Option<u64>,
}

impl Image {
    pub(super) fn open(path: &Path, read_only: bool) -> Result<Self, Problem> {
        Self::of(claim::open(path, read_only)?)
    }

    pub(super) fn open_unclaimed(path: &Path) -> Result<Self, Problem> {
        claim::metadata_of_disk(path).and_then(|_| Self::of(File::open(path)?))
    }

    pub(super) fn of(mut file: File) -> Result<Self, Problem> {
        let image = Self {
            len: file.seek(SeekFrom::End(0))?.into(),
            direct_alignment: bypass_page_cache(&file),
            file,
        };
        image.if_raw()
    }

    fn if_raw(self) -> Result<Self, Problem> {
        #[repr(align(4096))]
        struct Aligned([u8; PAGE_SIZE]);
        let mut start = Aligned([0; PAGE_SIZE]);
        self.read(&mut start.0, 0)?;
        match FORMATS.iter().find(|(magic, _)| start.0.starts_with(magic)) {
            Some((_, format)) => Err(Problem::Format(format)),
            None => Ok(self),
        }
    }

    pub(super) fn measured_again(&self) -> Result<Self, Problem> {
        Self::of(self.file.try_clone()?)
    }

    pub(super) fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    /// The file's length now, which another program may have changed.
    pub(super) fn measure(&self) -> io::Result<u64> {
        (&self.file).seek(SeekFrom::End(0))
    }

    pub(super) fn set_len(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)?;
        self.len.store(len, Relaxed);
        Ok(())
    }

    pub(super) fn lengthen(&self, len: u64) -> io::Result<()> {
        self.len.store(self.measure()?, Relaxed);
        if self.len() < len {
            self.set_len(len)
        } else {
            Ok(())
        }
    }

    /// Whether the host keeps copies of what is read and written.
    pub(super) fn is_cached(&self) -> bool {
        // A device's node is on a tmpfs, and its data is not.
        let is_device = (self.file.metadata()).is_ok_and(|it| it.file_type().is_block_device());
        let is_caching = fstatfs(&self.file).is_ok_and(|fs| CACHING.contains(&fs.f_type));
        self.direct_alignment.is_none() || is_caching && !is_device
    }

    pub(super) fn is_at(&self, path: &Path) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        identity(path.metadata()) == identity(self.file.metadata())
    }

    /// Reads an aligned range, which has zeros past the end of the file.
    pub(super) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() && offset + (done as u64) < self.len() {
            match OnDisk(&self.file).read_at(&mut buffer[done..], offset + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        buffer[done..].fill(0);
        Ok(())
    }

    /// Writes an aligned range, which may reach past the end of the file.
    pub(super) fn write(&self, buffer: &[u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        // The file may have been made longer since it was measured, and must not be cut back.
        let len = match end > self.len() {
            true => self.measure()?,
            false => self.len(),
        };
        let overshoots = end > len;
        OnDisk(&self.file).write_all_at(buffer, offset)?;
        if overshoots {
            self.file.set_len(len)?;
        }
        Ok(())
    }
}

/// Turns on `O_DIRECT` and returns the alignment it needs, unless it would not work.
fn bypass_page_cache(file: &File) -> Option<u64> {
    const PAGE: u64 = PAGE_SIZE as u64;
    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let alignment = match status.filter(|s| s.stx_mask & StatxFlags::DIOALIGN.bits() != 0) {
        Some(status) => status.stx_dio_offset_align.into(),
        // tmpfs accepts the flag, but its files are nothing but page cache.
        None if fstatfs(file).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC) => return None,
        None => PAGE,
    };
    let works = (1..=PAGE).contains(&alignment) && fcntl_setfl(file, OFlags::DIRECT).is_ok();
    works.then(|| alignment.max(SECTOR))
}

/// Room for what is no secret. It is made when first needed.
#[derive(Default)]
pub struct Staging(Vec<u8>);

impl Staging {
    /// Aligned for direct I/O.
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(len + PAGE_SIZE), 0);
        let start = self.0.as_ptr().align_offset(PAGE_SIZE);
        &mut self.0[start..][..len]
    }
}
