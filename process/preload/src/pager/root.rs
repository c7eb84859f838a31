//! The root of this process's keys, and the way of the CPU root's device through `fork`.
//!
//! Keys depend on the user who opened the device, and the program may since have changed its user
//! or its root. So the thread that forks borrows the pager's descriptor for the child.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};

use memory_backend::host::{self, KEY_DEVICE};
use memory_backend::{KeyRoot, Protection, SetupError};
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
static IS_IN_MEMORY: AtomicBool = AtomicBool::new(true);

pub fn is_in_memory() -> bool {
    IS_IN_MEMORY.load(SeqCst)
}

fn hand_in(device: OwnedFd) {
    DEVICE.store(device.as_raw_fd(), SeqCst);
    host::use_key_device(device);
}

fn open() -> Result<(), SetupError> {
    hand_in(File::open(KEY_DEVICE).map_err(SetupError::CpuRoot)?.into());
    OPENER.store(geteuid().as_raw(), SeqCst);
    host::check_cpu_root()
}

/// For a new program.
pub fn choose(settings: &Settings) -> Result<Protection, SetupError> {
    let mut protection = settings.protection.clone();
    if protection.key_root == KeyRoot::Cpu {
        match open() {
            Err(_) if settings.root_is_a_default => protection.key_root = KeyRoot::Memory,
            result => result?,
        }
    }
    if protection.key_root != KeyRoot::Cpu {
        DEVICE.store(NONE, SeqCst);
    }
    IS_IN_MEMORY.store(protection.key_root == KeyRoot::Memory, SeqCst);
    Ok(protection)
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
            return Err(SetupError::CpuRoot(std::io::Error::other(cause)));
        }
        open()?;
    }
    Ok(())
}
