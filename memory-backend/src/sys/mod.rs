//! Thin wrappers over the kernel and the CPU, with safe types. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

pub(crate) mod file;
pub(crate) mod foreign;
pub(crate) mod holder;
pub(crate) mod key_device;
pub(crate) mod key_page;
pub(crate) mod key_requests;
pub(crate) mod lender;
pub(crate) mod mapping;
mod numa;
pub(crate) mod pathless;
mod pipes;
pub(crate) mod registers;
pub(crate) mod scrub;
pub(crate) mod secret;
pub(crate) mod slots;
pub(crate) mod spin;
pub(crate) mod sync;
pub(crate) mod uffd;
pub(crate) mod wiper;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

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

/// Whether the host has swap, or will not say. If so, an encrypted memory must be able to lock its
/// frames.
pub fn has_swap() -> bool {
    // SAFETY: all zeros is a valid `sysinfo`.
    let mut info: libc::sysinfo = unsafe { std::mem::zeroed() };
    // SAFETY: `info` is valid for writing.
    let failed = unsafe { libc::sysinfo(&mut info) } != 0;
    failed || info.totalswap > 0
}

/// Whether this program has more privilege than the user who gave it its environment.
pub(crate) fn is_setuid() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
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
