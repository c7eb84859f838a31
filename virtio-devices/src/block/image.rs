//! A raw image or a block device: a locked file, read and written past the page cache.

use std::fs::{File, Metadata, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use memory_backend::PAGE_SIZE;
use memory_backend::host::OnDisk;
use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, fstatfs, major, minor, statx};

use super::SECTOR;

/// Image formats that would boot as garbage, by their first bytes.
const FORMATS: [(&[u8], &str); 3] = [
    (b"QFI\xfb", "qcow2"),
    (b"KDMV", "vmdk"),
    (b"vhdxfile", "vhdx"),
];

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is neither a file nor a block device")]
    NotADisk,
    #[error("it is read-only. Add \",ro\" after its name, or make it writable.")]
    ReadOnly,
    #[error(
        "it is in use by another VM, or mounted. A disk can be shared only if all use \",ro\"."
    )]
    InUse,
    #[error(
        "it is a {0} image, and only raw ones are supported. \
         Convert it: qemu-img convert -O raw FILE FILE.raw"
    )]
    Format(&'static str),
    #[error("it is not the encrypted disk that was at this path when the VM was restored")]
    Replaced,
    #[error("it is not encrypted, and so cannot take the place of a disk that is")]
    NotEncrypted,
}

pub(super) struct Image {
    pub(super) file: File,
    /// In bytes, with any part of a sector at the end.
    pub(super) len: u64,
    /// What direct I/O needs, if the file has that.
    pub(super) direct_alignment: Option<u64>,
}

impl Image {
    pub(super) fn open(path: &Path, read_only: bool) -> Result<Self, Problem> {
        Self::of(open_locked(path, read_only)?)
    }

    pub(super) fn open_unclaimed(path: &Path) -> Result<Self, Problem> {
        metadata_of_disk(path).and_then(|_| Self::of(File::open(path)?))
    }

    pub(super) fn of(mut file: File) -> Result<Self, Problem> {
        let image = Self {
            len: file.seek(SeekFrom::End(0))?,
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

    pub(super) fn is_at(&self, path: &Path) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        identity(path.metadata()) == identity(self.file.metadata())
    }

    /// Reads an aligned range, which may reach past the end of the file.
    pub(super) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() && offset + (done as u64) < self.len {
            match OnDisk(&self.file).read_at(&mut buffer[done..], offset + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Writes an aligned range, which may reach past the end of the file.
    pub(super) fn write(&self, buffer: &[u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        // The file may have been made longer since it was measured, and must not be cut back.
        let len = match end > self.len {
            true => (&self.file).seek(SeekFrom::End(0))?,
            false => self.len,
        };
        let overshoots = end > len;
        OnDisk(&self.file).write_all_at(buffer, offset)?;
        if overshoots {
            self.file.set_len(len)?;
        }
        Ok(())
    }
}

/// It comes before opening, which would wait for ever on a pipe.
fn metadata_of_disk(path: &Path) -> Result<Metadata, Problem> {
    let metadata = path.metadata()?;
    if !metadata.file_type().is_block_device() && !metadata.is_file() {
        return Err(Problem::NotADisk);
    }
    Ok(metadata)
}

fn open_locked(path: &Path, read_only: bool) -> Result<File, Problem> {
    let metadata = metadata_of_disk(path)?;
    let is_device = metadata.file_type().is_block_device();
    // Root could write in spite of the mode, and a read-only device opens for writing.
    if !read_only
        && (metadata.permissions().readonly() || is_device && is_protected(metadata.rdev()))
    {
        return Err(Problem::ReadOnly);
    }
    let mut options = File::options();
    options.read(true).write(!read_only);
    // On a block device, O_EXCL fails if it is mounted.
    options.custom_flags(if is_device && !read_only {
        libc::O_EXCL
    } else {
        0
    });
    let file = options
        .open(path)
        .map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => Problem::InUse,
            Some(libc::EROFS | libc::EACCES | libc::EPERM) if File::open(path).is_ok() => {
                Problem::ReadOnly
            }
            _ => error.into(),
        })?;
    match if read_only {
        file.try_lock_shared()
    } else {
        file.try_lock()
    } {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Problem::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn is_protected(device: u64) -> bool {
    let flag = format!("/sys/dev/block/{}:{}/ro", major(device), minor(device));
    std::fs::read(flag).is_ok_and(|flag| flag.starts_with(b"1"))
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
