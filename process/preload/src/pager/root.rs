//! The root of this process's keys, and the way of the CPU root's device through `fork`.
//!
//! Keys depend on the user who opened the device, and the program may since have changed its user
//! or its root. So the thread that forks borrows the pager's descriptor for the child.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

use memory_backend::{KeyRoot, NoKeyDevice, SetupError, host};
use process::launch::Settings;
use rustix::process::geteuid;

use super::thread::PAGER_ID;
use crate::sys::{self, int, word};

const NONE: c_int = -1;
/// From Linux 6.9.
const PIDFD_THREAD: c_int = libc::O_EXCL;

/// In the pager's table.
static DEVICE: AtomicI32 = AtomicI32::new(NONE);
static OPENER: AtomicU32 = AtomicU32::new(0);
/// In the program's table, during a `fork`.
static BORROWED: AtomicI32 = AtomicI32::new(NONE);

fn hand_in(device: OwnedFd) {
    DEVICE.store(device.as_raw_fd(), SeqCst);
    host::use_key_device(device);
}

fn open() -> Result<(), SetupError> {
    hand_in(host::open_key_device().map_err(SetupError::CpuRoot)?.into());
    OPENER.store(geteuid().as_raw(), SeqCst);
    Ok(())
}

/// For a new program. It gets the root of the one that started it, or none.
pub fn prepare(settings: &Settings) -> Result<(), SetupError> {
    match settings.protection.key_root {
        KeyRoot::Cpu => open(),
        _ => Ok(()),
    }
}

/// On the thread that is about to fork.
pub fn borrow() {
    let device = DEVICE.load(SeqCst);
    if device == NONE {
        return;
    }
    // SAFETY: the calls take only numbers, and fail for one that is an error.
    let borrowed = unsafe {
        let pager = [PAGER_ID.load(SeqCst) as usize, word(PIDFD_THREAD)];
        let pager = sys::call(libc::SYS_pidfd_open, pager).cast_unsigned();
        let copy = sys::call(libc::SYS_pidfd_getfd, [pager, word(device)]).cast_unsigned();
        // Above stderr's number, which may be free.
        let borrowed = sys::call(libc::SYS_fcntl, [copy, word(libc::F_DUPFD_CLOEXEC), 3]);
        sys::call(libc::SYS_close, [copy]);
        sys::call(libc::SYS_close, [pager]);
        borrowed
    };
    BORROWED.store(int(borrowed).max(NONE), SeqCst);
}

pub fn borrowed() -> Option<c_int> {
    Some(BORROWED.load(SeqCst)).filter(|&borrowed| borrowed != NONE)
}

/// On that thread, in the parent, and in the child once its pager has a copy.
pub fn give_back() {
    if let Some(borrowed) = borrowed() {
        BORROWED.store(NONE, SeqCst);
        // SAFETY: the descriptor is ours.
        unsafe { sys::call(libc::SYS_close, [word(borrowed)]) };
    }
}

/// On a child's pager.
pub fn inherit() -> Result<(), SetupError> {
    if let Some(borrowed) = borrowed() {
        // SAFETY: nothing else owns this thread's copy of it.
        hand_in(unsafe { OwnedFd::from_raw_fd(borrowed) });
    } else if DEVICE.load(SeqCst) != NONE {
        if OPENER.load(SeqCst) != geteuid().as_raw() {
            let cause =
                "it was opened by another user, and to pass it on takes Linux 6.9 and pidfd_getfd";
            let cause = NoKeyDevice::Failed(std::io::Error::other(cause));
            return Err(SetupError::CpuRoot(cause));
        }
        open()?;
    }
    Ok(())
}
