//! The file systems on the VM's writable disks.
//!
//! A disk that grows is far larger than its file system, and its file on the host is only as long as the
//! last block in use. So the file system is made to fill from its start, and grows before it is full.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use container_protocol::Bay;
use rustix::mount::MountFlags;

use crate::error::{Answer, During, Reason};
use crate::files::{mount_new, remove_mount};
use crate::{bays, sys};

const BLOCK: u64 = 4096;
const GIB: u64 = 1 << 30;
/// The first size of one that grows. It is one flexible group, so all its tables are at its start.
const STEP: u64 = 16 * GIB;
/// A new one has only spare superblocks past this, which would make its file as long as it is.
const END_OF_TABLES: u64 = 256 << 20;
const INODE_FOR_EACH: u64 = 32 << 10;
/// Half a step stays free, which is more than can be written between two looks.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const UNMOUNTING: Duration = Duration::from_secs(20);

/// A disk of the VM, by its name under `/dev`.
pub struct Disk(pub String);

type Grow = fn(&Disk, &Path) -> io::Result<()>;

/// Those that are mounted and may have to grow, with their places.
fn growing() -> MutexGuard<'static, Vec<(Disk, PathBuf, Grow)>> {
    static ALL: Mutex<Vec<(Disk, PathBuf, Grow)>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch() {
    loop {
        // It fails while the host's disk is full, as writes do.
        (growing().iter()).for_each(|(disk, path, grow)| _ = grow(disk, path));
        std::thread::sleep(LOOK_EVERY);
    }
}

impl Disk {
    pub fn in_bay(bay: Bay) -> Answer<Self> {
        bays::disk_in(bay).map(Self).during("find a disk")
    }

    pub fn node(&self) -> String {
        format!("/dev/{}", self.0)
    }

    /// With no `size`, it fills the disk.
    pub fn format(&self, options: &[&str], size: Option<u64>) -> Answer<()> {
        let mut mke2fs = Command::new("/bin/mke2fs");
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0"]);
        mke2fs.args(options).arg(self.node());
        let output = mke2fs
            .args(size.map(|bytes| (bytes / BLOCK).to_string()))
            .output();
        let output = output.during("run mke2fs")?;
        let said = String::from_utf8_lossy(&output.stderr);
        let formatted = output.status.success().then_some(()).ok_or(said.trim());
        formatted.during("format a disk, for which the host's own must have room")
    }

    /// Nothing on it outlasts the VM, so it has no journal and no spare superblocks.
    pub fn make_scratch(&self, path: &Path) -> Answer<()> {
        let features = "^has_journal,^resize_inode,sparse_super2";
        let lazily = "nodiscard,lazy_itable_init=1,num_backup_sb=0";
        self.format(&["-O", features, "-E", lazily], None)?;
        let options = "noinit_itable,nobarrier,no_prefetch_block_bitmaps";
        mount_new("ext4", &self.node(), path, MountFlags::empty(), options)
    }

    /// Linux cannot resize a mounted file system that was made without spare superblocks.
    pub fn format_to_grow(&self) -> Answer<()> {
        let lazily = "nodiscard,lazy_itable_init=1,lazy_journal_init=1,packed_meta_blocks=1";
        let ratio = INODE_FOR_EACH.to_string();
        let layout = ["-G", "128", "-I", "256", "-i", &ratio, "-J", "size=32"];
        let options = [&layout[..], &["-O", "^resize_inode,64bit", "-E", lazily]].concat();
        self.format(&options, Some(STEP))?;
        let disk = File::options().write(true).open(self.node());
        let discarded = disk.and_then(|disk| sys::discard(&disk, END_OF_TABLES, 2 * STEP));
        discarded.during("shorten a new disk")
    }

    /// The first MiB, where every file system and partition table leaves a mark.
    pub fn is_blank(&self) -> io::Result<bool> {
        let mut start = Vec::new();
        File::open(self.node())?
            .take(1 << 20)
            .read_to_end(&mut start)?;
        Ok(start.iter().all(|&byte| byte == 0))
    }

    /// Four bytes at this offset in the superblock.
    fn field(&self, at: u64) -> io::Result<u64> {
        let mut bytes = [0; 4];
        File::open(self.node())?.read_exact_at(&mut bytes, 1024 + at)?;
        Ok(u32::from_le_bytes(bytes).into())
    }

    /// To mount it without its journal would then hide writes that were synced.
    fn has_unwritten_journal(&self) -> io::Result<bool> {
        const NEEDS_RECOVERY: u64 = 4;
        let (magic, features) = (self.field(0x38)? & 0xffff, self.field(0x60)?);
        Ok(magic == 0xef53 && features & NEEDS_RECOVERY != 0)
    }

    pub fn mount(&self, path: &Path, read_only: bool, grows: bool) -> Answer<()> {
        if read_only && self.has_unwritten_journal().during("read the volume")? {
            return Err(Reason::new(
                "the volume was not unmounted, and its journal has to be replayed. Run a container \
                 with it once without :ro",
            ));
        }
        let (flags, options) = match (read_only, grows) {
            (true, _) => (MountFlags::RDONLY, ""),
            (false, false) => (MountFlags::empty(), ""),
            (false, true) => (
                MountFlags::empty(),
                "discard,errors=remount-ro,noinit_itable,no_prefetch_block_bitmaps,mb_optimize_scan=0",
            ),
        };
        let advice = match grows {
            true => "The host's disk may be full",
            false => "A volume must be blank, or hold ext4",
        };
        mount_new("ext4", &self.node(), path, flags, options)
            .map_err(|error| Reason::new(format!("{error}. {advice}")))?;
        if grows && !read_only {
            // Otherwise each large file goes after the one before, and freed blocks wait for long.
            let smallest_large_file = format!("/sys/fs/ext4/{}/mb_stream_req", self.0);
            fs::write(smallest_large_file, u32::MAX.to_string()).during("tune ext4")?;
        }
        if !read_only {
            let grow = if grows {
                Self::grow_if_needed
            } else {
                Self::fill
            };
            let _ = grow(self, path);
            growing().push((Self(self.0.clone()), path.into(), grow));
            static WATCH: Once = Once::new();
            WATCH.call_once(|| _ = std::thread::spawn(watch));
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok((self.field(0x4)? | self.field(0x150)? << 32) * BLOCK)
    }

    /// For a disk with a size, which its operator may have raised.
    fn fill(&self, path: &Path) -> io::Result<()> {
        let block = rustix::fs::statvfs(path)?.f_frsize;
        let blocks = File::open(self.node())?.seek(SeekFrom::End(0))? / block;
        match blocks > self.size()? / BLOCK {
            true => sys::resize(&File::open(path)?, blocks),
            false => Ok(()),
        }
    }

    fn grow_if_needed(&self, path: &Path) -> io::Result<()> {
        let now = rustix::fs::statvfs(path)?;
        let free = (now.f_bavail * BLOCK).min(now.f_ffree * INODE_FOR_EACH);
        if free >= (STEP / 2).max(now.f_blocks * BLOCK / 8) {
            return Ok(());
        }
        let capacity = File::open(self.node())?.seek(SeekFrom::End(0))?;
        let size = self.size()?;
        let size = (size + size / 4).next_multiple_of(STEP).min(capacity);
        sys::resize(&File::open(path)?, size / BLOCK)
    }

    /// Gives back room until `deadline`, since ext4 does so in the background and may not have got to all.
    pub fn trim(&self, path: &Path, deadline: Instant) -> io::Result<()> {
        let top = File::open(path)?;
        let pieces = (0..self.size()? / GIB).take_while(|_| Instant::now() < deadline);
        pieces.for_each(|piece| _ = sys::trim(&top, piece * GIB, GIB));
        Ok(())
    }

    /// Waits a moment for whatever still has the disk mounted. After that, its journal will need a replay.
    pub fn await_unmount(&self) {
        let (mut alone, start) = (File::options(), Instant::now());
        alone.read(true).custom_flags(libc::O_EXCL);
        let is_busy = |error: io::Error| error.kind() == io::ErrorKind::ResourceBusy;
        while alone.open(self.node()).is_err_and(is_busy) && start.elapsed() < UNMOUNTING {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Takes away the mount at `path`, and all in it.
pub fn unmount(path: &Path) -> io::Result<()> {
    growing().retain(|(_, place, _)| !place.starts_with(path));
    remove_mount(path)
}
