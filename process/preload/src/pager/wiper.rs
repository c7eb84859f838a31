//! A process that shares the address space, and so outlives it. When the pager's thread ends, by a
//! signal, a crash or an `exec`, it wipes Clear and the keys before the kernel frees them.
//!
//! It sends no signal when it ends, so the program's `wait` does not see it.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use process::launch::WIPER_NAME;

use super::thread::{PAGER_ID, Place};
use super::{SPACE, sandbox, shared};
use crate::sys::{self, address, word};

const CLONE_AUTOREAP: usize = 1 << 34;

static WIPER_ID: AtomicI32 = AtomicI32::new(0);
static IS_DISMISSED: AtomicBool = AtomicBool::new(false);

/// It shares the userfaultfd, so no thread that outlives the pager is handed a page of zeros.
/// Returns whether it will vanish when it ends, as it can from Linux 7.1, and leave no zombie.
pub fn start(place: &Place) -> io::Result<bool> {
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_FS;
    let stack = place.wiper_stack();
    // SAFETY: the stack is the wiper's alone. It shares the pager's storage, of which it uses only
    // `errno`, and that only on a failure while the pager lives.
    let (id, vanishes) = unsafe {
        match clone3(word(flags) | CLONE_AUTOREAP, &stack) {
            id @ 1.. => (id, true),
            _ => {
                let top = with_exposed_provenance_mut(stack.end);
                (libc::clone(main, top, flags, null_mut()), false)
            }
        }
    };
    if id < 0 {
        return Err(io::Error::last_os_error());
    }
    WIPER_ID.store(id, SeqCst);
    Ok(vanishes)
}

/// Runs [`main`] in a new task. libc has no wrapper for the one call that takes the newer flags.
///
/// # Safety
/// The stack is aligned, and not in use.
unsafe fn clone3(flags: usize, stack: &Range<usize>) -> c_int {
    // `struct clone_args`, up to the size of the stack and the storage.
    let arguments = [flags, 0, 0, 0, 0, stack.start, stack.len(), 0];
    let result: isize;
    // SAFETY: the new task starts on its own stack, and never leaves the block.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "call rdx",
            "mov edi, eax",
            "mov eax, {exit}",
            "syscall",
            "2:",
            exit = const libc::SYS_exit,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &arguments, in("rsi") size_of_val(&arguments),
            in("rdx") main as *const (),
            out("rcx") _, out("r11") _,
        );
    }
    sys::int(result)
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
            [word(libc::PR_SET_NAME), address(WIPER_NAME)],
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
