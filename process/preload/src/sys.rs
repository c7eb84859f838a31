//! System calls that leave `errno`, and so the calling thread's paged storage, alone.

use std::arch::asm;
use std::ffi::{c_int, c_long};
use std::fmt::{self, Write};
use std::sync::atomic::AtomicU32;

pub use memory_backend::PAGE_SIZE;

/// Returns the result, or the negated error.
///
/// # Safety
/// The call's own conditions hold.
#[inline(always)]
pub unsafe fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> isize {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: the caller vouches for the call, and the clobbers are the kernel's.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5),
            out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    result
}

/// A number, as a call's argument.
pub const fn word(number: c_int) -> usize {
    (number as isize).cast_unsigned()
}

/// A pointer, as a call's argument.
pub fn address<T: ?Sized>(pointer: *const T) -> usize {
    pointer.expose_provenance()
}

/// The low half of a result or an argument.
#[expect(clippy::cast_possible_truncation, reason = "C's int")]
pub const fn int(value: isize) -> c_int {
    value as c_int
}

pub fn is_error(result: isize) -> bool {
    (-4095..0).contains(&result)
}

/// Turns a result into libc's form: an error goes to `errno`.
pub fn as_libc(result: isize) -> isize {
    if !is_error(result) {
        return result;
    }
    // SAFETY: libc gives each thread a valid `errno`.
    unsafe { *libc::__errno_location() = -int(result) };
    -1
}

pub fn process_id() -> usize {
    // SAFETY: it takes no arguments.
    unsafe { call(libc::SYS_getpid, []) }.cast_unsigned()
}

pub fn thread_id() -> usize {
    // SAFETY: it takes no arguments.
    unsafe { call(libc::SYS_gettid, []) }.cast_unsigned()
}

/// The address of the calling thread's control block. Its thread-local storage lies below.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI puts the block's own address at its start.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Sleeps, perhaps not for long, if `word` still holds `value`. It is not a private futex, since
/// the kernel's wake-up at a thread's end is not.
pub fn wait(word: &AtomicU32, value: u32) {
    // SAFETY: the word is valid, and there is no timeout.
    unsafe { call(libc::SYS_futex, [address(word), 0, value as usize]) };
}

pub fn wake(word: &AtomicU32) {
    // SAFETY: the word is valid.
    unsafe { call(libc::SYS_futex, [address(word), 1, 1]) };
}

/// Sets the calling thread's signal mask, libc's own signals included, and returns the old one.
pub fn mask_signals(mask: u64) -> u64 {
    let mut old = 0u64;
    let how = word(libc::SIG_SETMASK);
    // SAFETY: both sets are valid, and of the size that is given.
    unsafe {
        call(
            libc::SYS_rt_sigprocmask,
            [how, address(&mask), address(&raw mut old), 8],
        )
    };
    old
}

/// New zeros that are not paged, or the negated error.
pub fn map(len: usize) -> isize {
    let protection = word(libc::PROT_READ | libc::PROT_WRITE);
    let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { call(libc::SYS_mmap, [0, len, protection, flags, usize::MAX, 0]) }
}

pub fn exit(status: c_int) -> ! {
    loop {
        // SAFETY: it takes only a number.
        unsafe { call(libc::SYS_exit_group, [word(status)]) };
    }
}

/// Writes an error as one line, with no allocation.
pub fn complain(descriptor: usize, message: fmt::Arguments<'_>) {
    struct Line([u8; 512], usize);
    impl Write for Line {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let len = text.len().min(self.0.len() - 1 - self.1);
            self.0[self.1..][..len].copy_from_slice(&text.as_bytes()[..len]);
            self.1 += len;
            Ok(())
        }
    }
    let mut line = Line([b'\n'; 512], 0);
    let _ = write!(line, "cryptvmm exec: error: {message}");
    // SAFETY: the buffer has that many bytes.
    unsafe { call(libc::SYS_write, [descriptor, address(&line.0), line.1 + 1]) };
}

/// Calls `function` on the stack that ends at `top`.
///
/// # Safety
/// That stack is aligned, large enough, and not in use.
pub unsafe fn on_stack(top: usize, function: extern "C" fn() -> isize) -> isize {
    let result;
    // SAFETY: the function keeps r12, as the ABI demands.
    unsafe {
        asm!(
            "mov r12, rsp",
            "mov rsp, rdi",
            "call rsi",
            "mov rsp, r12",
            in("rdi") top, in("rsi") function,
            out("r12") _, lateout("rax") result,
            clobber_abi("C"),
        );
    }
    result
}
