//! A process that shares the address space, and so outlives it. When the pager's thread ends, by a
//! signal, a crash or an `exec`, it wipes Clear and the keys before the kernel frees them.
//!
//! It sends no signal when it ends, so the program's `wait` does not see it.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use super::thread::{PAGER_ID, Place};
use super::{SPACE, sandbox, shared};
use crate::sys::{self, address, word};

static WIPER_ID: AtomicI32 = AtomicI32::new(0);
static IS_DISMISSED: AtomicBool = AtomicBool::new(false);

/// It shares the userfaultfd, so no thread that outlives the pager is handed a page of zeros.
pub fn start(place: &Place) -> io::Result<()> {
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_FS;
    // SAFETY: the stack is the wiper's alone. It shares the pager's storage, of which it uses only
    // `errno`, and that only on a failure while the pager lives.
    match unsafe { libc::clone(main, place.wiper_stack(), flags, null_mut()) } {
        -1 => return Err(io::Error::last_os_error()),
        id => WIPER_ID.store(id, SeqCst),
    }
    Ok(())
}

/// For a pager that has done the wipe itself: leaves no process behind.
pub fn dismiss() {
    IS_DISMISSED.store(true, SeqCst);
    PAGER_ID.store(0, SeqCst);
    sys::wake(&PAGER_ID);
    // SAFETY: no status is asked for.
    unsafe {
        sys::call(
            libc::SYS_wait4,
            [word(WIPER_ID.load(SeqCst)), 0, word(libc::__WALL)],
        )
    };
}

extern "C" fn main(_: *mut c_void) -> c_int {
    // SAFETY: the name is a C string. In a session of its own, it survives a signal to the group.
    unsafe {
        sys::call(
            libc::SYS_prctl,
            [word(libc::PR_SET_NAME), address(c"cryptvmm-wiper")],
        );
        sys::call(libc::SYS_setsid, []);
    }
    // If this fails so does the pager's attempt, which ends the program.
    let _ = sandbox::enter();
    while let id @ 1.. = PAGER_ID.load(SeqCst) {
        sys::wait(&PAGER_ID, id);
    }
    if !IS_DISMISSED.load(SeqCst) {
        // SAFETY: the pager's thread has ended, and `wipe` is made for the state that it left.
        unsafe {
            shared().place.wipe_pager_stack();
            (*SPACE.load(SeqCst)).wipe();
        }
    }
    0
}
