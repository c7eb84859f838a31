//! Thin wrappers over the kernel and the CPU.
#![allow(unsafe_code)]

pub(crate) mod foreign;
pub(crate) mod mapping;
pub(crate) mod scrub;
pub(crate) mod secret;
pub(crate) mod slots;
pub(crate) mod uffd;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::PAGE_SIZE;

/// Turns a system call's -1 into its `errno`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Takes ownership of the descriptor that a system call returned.
///
/// # Safety
/// `result` is -1 or a new descriptor that nothing else owns.
unsafe fn own(result: impl Into<i64>) -> io::Result<File> {
    let fd = i32::try_from(check(result)?).map_err(io::Error::other)?;
    // SAFETY: the caller hands the descriptor over.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) })
}

/// A file of `pages` pages in RAM, all of them holes.
pub(crate) fn memfd(pages: usize) -> io::Result<File> {
    // SAFETY: the name is a C string, and the call returns a new descriptor.
    let file = unsafe { own(libc::memfd_create(c"cryptvmm".as_ptr(), libc::MFD_CLOEXEC)) }?;
    file.set_len((pages * PAGE_SIZE) as u64).map(|()| file)
}

/// Frees `pages` of a file, as they are: wipe them first if they held plaintext.
pub(crate) fn punch_hole(file: &File, pages: Range<usize>) -> io::Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    let [offset, len] = [pages.start, pages.len()].map(|count| (count * PAGE_SIZE) as u64);
    fallocate(file, mode, offset, len)
}

/// Makes a file `len` bytes long, with its blocks allotted if the file system can do that.
pub(crate) fn reserve(file: &File, len: u64) -> io::Result<()> {
    match fallocate(file, 0, 0, len) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => file.set_len(len),
        result => result,
    }
}

fn fallocate(file: &File, mode: i32, offset: u64, len: u64) -> io::Result<()> {
    let (offset, len) = (offset.cast_signed(), len.cast_signed());
    loop {
        // SAFETY: the call takes only numbers.
        match check(unsafe { libc::fallocate(file.as_raw_fd(), mode, offset, len) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(drop),
        }
    }
}

/// Whether any swap space is on. If the kernel will not say, assume so.
pub(crate) fn has_swap() -> bool {
    // SAFETY: all zeros is a valid `sysinfo`.
    let mut info: libc::sysinfo = unsafe { std::mem::zeroed() };
    // SAFETY: `info` is valid for writing.
    let failed = unsafe { libc::sysinfo(&mut info) } != 0;
    failed || info.totalswap > 0
}

pub(crate) fn can_lock_any_size() -> bool {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    // Only `CAP_IPC_LOCK` can lock more than the limit.
    let over = usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX) / PAGE_SIZE + 1;
    limit.rlim_cur == libc::RLIM_INFINITY
        || mapping::Mapping::anonymous(over).is_ok_and(|mapping| mapping.lock().is_ok())
}

/// Ends the process at once: no other thread may go on to use the memory.
pub(crate) fn exit_now(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Returns whether `done` came true within `patience`.
pub(crate) fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= patience {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}
