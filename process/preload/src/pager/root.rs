//! The root of this process's keys, and the way of the CPU root's device through `fork`.
//!
//! Keys depend on the user who opened the device, and the program may since have changed its user
//! or its root. So the thread that forks borrows the pager's descriptor for the child.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

use memory_backend::{KeyRoot, NoKeyDevice, SetupError, host};
use process::launch::{LinkAddress, Settings};
use rustix::process::{
    PidfdFlags, PidfdGetfdFlags, Resource, geteuid, getrlimit, pidfd_getfd, pidfd_open,
};

use crate::sys;

const NONE: c_int = -1;
/// For the time of a lock.
const CLOSED: c_int = -2;
/// From Linux 6.9.
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL.cast_unsigned());

/// In the pager's table.
static DEVICE: AtomicI32 = AtomicI32::new(NONE);
static OPENER: AtomicU32 = AtomicU32::new(0);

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

/// After a lock that has left nothing. The device is closed too, so that the module can be replaced,
/// unless the program has left no room for another.
pub fn leave() {
    host::leave_key_module();
    let (device, limit) = (DEVICE.load(SeqCst), getrlimit(Resource::Nofile).current);
    let has_room = u64::try_from(device).is_ok_and(|it| limit.is_none_or(|limit| it < limit));
    if has_room && host::take_back_key_device().is_some() {
        DEVICE.store(CLOSED, SeqCst);
    }
}

/// Before an unlock. If it cannot open the device itself, it takes the one that the `server` has `sent`.
pub fn come_back(sent: Option<OwnedFd>, server: Option<&LinkAddress>) {
    if DEVICE.load(SeqCst) != CLOSED {
        return;
    }
    let is_own = open().is_ok();
    if let Some((sent, server)) = sent.zip(server).filter(|_| !is_own) {
        hand_in(sent);
        OPENER.store(server.user, SeqCst);
    }
}

/// On the thread that is about to fork, which must close it by [`sys::close`].
pub fn borrow() -> Option<OwnedFd> {
    let device = Some(DEVICE.load(SeqCst)).filter(|&device| device != NONE)?;
    let pager = pidfd_open(sys::pager_id()?, PIDFD_THREAD).ok()?;
    let borrowed = pidfd_getfd(&pager, device, PidfdGetfdFlags::empty()).and_then(|copy| {
        // Above stderr's number, which may be free.
        let borrowed = rustix::io::fcntl_dupfd_cloexec(&copy, 3);
        sys::close(copy);
        borrowed
    });
    sys::close(pager);
    borrowed.ok()
}

/// On a child's pager, with its copy of what was `borrowed`.
pub fn inherit(borrowed: Option<OwnedFd>) -> Result<(), SetupError> {
    if let Some(borrowed) = borrowed {
        hand_in(borrowed);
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
