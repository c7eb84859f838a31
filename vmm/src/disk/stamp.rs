//! Stamps a disk for a snapshot, and refuses at the restore one that the guest's cache would not match.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::UNIX_EPOCH;

use luks::Origin;
use rustix::fs::{major, minor};
use virtio_devices::block::{Disk, DiskError, Drive};

use crate::config::{Dialect, DiskConfig, FileStamp, Stamp};

#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has {now} bytes, and had {saved} when the snapshot was made")]
    Size { now: u64, saved: u64 },
    #[error(
        "it has been written since the snapshot was made, and the guest would corrupt it. Give a \
         copy from that time, as a new file, with {0}; or boot the disk afresh."
    )]
    Written(&'static str),
    #[error(
        "it is not the file that the snapshot was made with. If it is a copy from that time, name \
         it with --disk."
    )]
    Replaced,
}

/// First makes what the guest has written durable, since the saved guest counts on that.
pub(crate) fn of(drive: &Drive) -> io::Result<Stamp> {
    drive.flush()?;
    let disk = drive.disk();
    Ok(Stamp {
        sectors: disk.sectors(),
        sector_size: drive.sector_size(),
        luks: Origin::of(&*disk)?,
        file: disk.file().map(of_file).transpose()?,
    })
}

fn of_file(mut file: &File) -> io::Result<FileStamp> {
    let found = file.metadata()?;
    let (identity, version) = if found.file_type().is_block_device() {
        of_device(found.rdev())
    } else {
        // A new file may get the number of one that was removed.
        let born = found
            .created()
            .ok()
            .and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let born = born.unwrap_or_default().as_nanos();
        let identity = format!("{}:{}:{born}", found.dev(), found.ino());
        (
            identity,
            format!("{}.{:09}", found.mtime(), found.mtime_nsec()),
        )
    };
    let bytes = file.seek(SeekFrom::End(0))?;
    Ok(FileStamp {
        bytes,
        identity,
        version,
    })
}

/// A device has no time of its last write, but until the host reboots the kernel counts the sectors
/// written and discarded (`Documentation/block/stat.rst`).
fn of_device(number: u64) -> (String, String) {
    let read = |path: &str| {
        fs::read_to_string(path)
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    let folder = format!("/sys/dev/block/{}:{}", major(number), minor(number));
    let (boot, medium) = (
        read("/proc/sys/kernel/random/boot_id"),
        read(&format!("{folder}/diskseq")),
    );
    let counters = read(&format!("{folder}/stat"));
    let counter = |index| counters.split_whitespace().nth(index).unwrap_or_default();
    (
        format!("{boot}:{number}:{medium}"),
        format!("{}+{}", counter(6), counter(13)),
    )
}

/// Accepts any disk of a guest that was not saved.
pub(super) fn check(disk: &Disk, config: &DiskConfig, dialect: Dialect) -> Result<(), DiskError> {
    let compare = |saved| compare(disk, saved, config.is_copy, dialect);
    let compared = config.stamp.as_ref().map_or(Ok(()), compare);
    compared.map_err(|mismatch| DiskError::new(&config.path, mismatch))
}

fn compare(disk: &Disk, stamp: &Stamp, is_copy: bool, dialect: Dialect) -> Result<(), Mismatch> {
    if let Some((saved, file)) = stamp.file.as_ref().zip(disk.file()) {
        let now = of_file(file)?;
        let is_same_file = now.identity == saved.identity;
        // Launchers put copies at the saved paths, and a larger file in place of a stub.
        let is_launchers = dialect == Dialect::Firecracker && !is_same_file && !is_copy;
        if now.bytes != saved.bytes && !is_launchers {
            return Err(Mismatch::Size {
                now: now.bytes,
                saved: saved.bytes,
            });
        } else if now.version != saved.version && is_same_file {
            return Err(Mismatch::Written(match dialect {
                Dialect::Cryptvmm => "--disk",
                Dialect::Firecracker => "drive_overrides",
            }));
        } else if now.version != saved.version && !is_copy && !is_launchers {
            return Err(Mismatch::Replaced);
        }
    }
    if disk.sectors() < stamp.sectors {
        let [now, saved] = [disk.sectors(), stamp.sectors].map(|it| it.saturating_mul(512));
        return Err(Mismatch::Size { now, saved });
    }
    Ok(())
}
