//! Opens a disk so that it has one writer, or only readers. Other programs claim one in three ways.

use std::fs::{self, File, Metadata, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{major, minor};

use super::problem::Problem;

/// QEMU takes shared locks on single bytes (`block/file-posix.c`): from 100 for what it does, and
/// from 200 for what it forbids others.
const READS: i64 = 100;
const WRITES: i64 = 101;
const FORBIDS_WRITES: i64 = 201;

/// It comes before opening, which would wait for ever on a pipe.
pub(super) fn metadata_of_disk(path: &Path) -> Result<Metadata, Problem> {
    let metadata = path.metadata()?;
    if !metadata.file_type().is_block_device() && !metadata.is_file() {
        return Err(Problem::NotADisk);
    }
    Ok(metadata)
}

/// It never waits for another user.
pub(super) fn open(path: &Path, read_only: bool) -> Result<File, Problem> {
    let metadata = metadata_of_disk(path)?;
    let is_device = metadata.file_type().is_block_device();
    // Root could write in spite of the mode, and a read-only device opens for writing.
    if !read_only && (metadata.permissions().readonly() || is_device && is_protected(&metadata)) {
        return Err(Problem::ReadOnly);
    }
    let mut options = File::options();
    options.read(true).write(!read_only);
    if is_device && !read_only {
        // This fails if it is mounted.
        options.custom_flags(libc::O_EXCL);
    }
    let file = options
        .open(path)
        .map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => Problem::InUse,
            Some(libc::EROFS | libc::EACCES | libc::EPERM) if File::open(path).is_ok() => {
                Problem::ReadOnly
            }
            _ => error.into(),
        })?;
    lock_whole(&file, read_only)?;
    lock_bytes(&file, read_only).map_err(|error| match error {
        Errno::EAGAIN | Errno::EACCES => Problem::InUse,
        _ => std::io::Error::from(error).into(),
    })?;
    let (now, held) = (path.metadata()?, file.metadata()?);
    match loop_device_on(&metadata, read_only) {
        // Its last user has put another file in its place.
        _ if (now.dev(), now.ino()) != (held.dev(), held.ino()) => Err(Problem::InUse),
        Some(name) => Err(Problem::Looped(name)),
        None => Ok(file),
    }
}

/// With `flock`, as `cryptsetup` does. That then waits, and cannot map or reformat a disk in use.
fn lock_whole(file: &File, read_only: bool) -> Result<(), Problem> {
    let locked = match read_only {
        true => file.try_lock_shared(),
        false => file.try_lock(),
    };
    locked.map_err(|error| match error {
        TryLockError::WouldBlock => Problem::InUse,
        TryLockError::Error(error) => error.into(),
    })
}

/// With `fcntl`, as QEMU does.
fn lock_bytes(file: &File, read_only: bool) -> nix::Result<()> {
    let range = |kind: c_int, l_start, l_len| libc::flock {
        l_type: kind.try_into().expect("it is small"),
        l_whence: 0,
        l_start,
        l_len,
        l_pid: 0,
    };
    if !read_only {
        return fcntl(file, FcntlArg::F_OFD_SETLK(&range(F_WRLCK, 0, 0))).map(drop);
    }
    for byte in [READS, FORBIDS_WRITES] {
        fcntl(file, FcntlArg::F_OFD_SETLK(&range(F_RDLCK, byte, 1)))?;
    }
    let mut writer = range(F_WRLCK, WRITES, 1);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut writer))?;
    match writer.l_type.into() {
        F_UNLCK => Ok(()),
        _ => Err(Errno::EAGAIN),
    }
}

/// The name of a loop device that is in the way. The driver takes no lock.
fn loop_device_on(disk: &Metadata, read_only: bool) -> Option<String> {
    let is_on_it = |device: &fs::DirEntry| {
        let name = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
        let name = std::ffi::OsStr::from_bytes(name.strip_suffix(b"\n").unwrap_or(&name));
        fs::metadata(name).is_ok_and(|it| (it.dev(), it.ino()) == (disk.dev(), disk.ino()))
    };
    let mut on_it = fs::read_dir("/sys/block").ok()?.flatten().filter(is_on_it);
    let device = on_it.find(|device| !(read_only && is_set(&device.path().join("ro"))))?;
    Some(device.file_name().to_string_lossy().into())
}

fn is_protected(device: &Metadata) -> bool {
    let (major, minor) = (major(device.rdev()), minor(device.rdev()));
    is_set(format!("/sys/dev/block/{major}:{minor}/ro").as_ref())
}

fn is_set(flag: &Path) -> bool {
    fs::read(flag).is_ok_and(|flag| flag.starts_with(b"1"))
}
