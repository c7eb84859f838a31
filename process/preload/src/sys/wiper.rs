//! A process that shares the address space, and so outlives it. When the pager's thread ends, by a
//! signal, a crash or an `exec`, it wipes Clear and the keys before the kernel frees them.
//!
//! It sends no signal when it ends, so the program's `wait` does not see it.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use process::launch::WIPER_NAME;

use super::kernel::{wait, wake};
use super::pager::{PAGER_ID, Pager, wipe_what_is_left, wiper_stack};
use super::raw::{call, int, word};

const CLONE_AUTOREAP: usize = 1 << 34;

static CONFINE: OnceLock<fn()> = OnceLock::new();
static IS_DISMISSED: AtomicBool = AtomicBool::new(false);
/// Becomes 1 once the wiper has its name and its session.
static IS_READY: AtomicU32 = AtomicU32::new(0);

pub struct Wiper {
    id: c_int,
    /// Whether it leaves no zombie when it ends, as it can from Linux 7.1.
    pub vanishes: bool,
}

impl Wiper {
    /// It shares the userfaultfd, so no thread that outlives the pager is handed a page of zeros.
    /// It first calls `confine`.
    pub fn start(pager: &mut Pager, confine: fn()) -> io::Result<Self> {
        assert!(!std::mem::replace(&mut pager.has_wiper, true));
        CONFINE.get_or_init(|| confine);
        IS_READY.store(0, SeqCst);
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_FS;
        let stack = wiper_stack();
        let top = with_exposed_provenance_mut(stack.end);
        // SAFETY: the stack is the wiper's alone. It shares the pager's storage, of which it uses only
        // `errno`, and that only on a failure while the pager lives.
        let (id, vanishes) = unsafe {
            match clone3(word(flags) | CLONE_AUTOREAP, &stack) {
                id @ 1.. => (id, true),
                _ => (libc::clone(main, top, flags, null_mut()), false),
            }
        };
        match id {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(Self { id, vanishes }),
        }
    }

    /// Until then a signal to the group would kill it too, and nobody would know it for a wiper.
    pub fn wait_until_ready(&self) {
        while IS_READY.load(SeqCst) == 0 {
            wait(&IS_READY, 0);
        }
    }

    /// For a pager that has done the wipe itself: leaves no process behind.
    pub fn dismiss(&self) {
        IS_DISMISSED.store(true, SeqCst);
        PAGER_ID.store(0, SeqCst);
        wake(&PAGER_ID);
        call(libc::SYS_wait4, [word(self.id), 0, word(libc::__WALL)]);
    }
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
    int(result.cast_unsigned())
}

extern "C" fn main(_: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(WIPER_NAME);
    // In a session of its own, it survives a signal to the group.
    call(libc::SYS_setsid, []);
    IS_READY.store(1, SeqCst);
    wake(&IS_READY);
    CONFINE.get().inspect(|confine| confine());
    while let id @ 1.. = PAGER_ID.load(SeqCst) {
        wait(&PAGER_ID, id);
    }
    if !IS_DISMISSED.load(SeqCst) {
        // SAFETY: the kernel has cleared the word, so the pager's thread has ended.
        unsafe { wipe_what_is_left() };
    }
    0
}
