//! System calls that leave `errno`, and so the calling thread's paged storage, alone.

use std::arch::asm;
use std::ffi::{c_int, c_long};
use std::ops::Range;
use std::ptr::with_exposed_provenance;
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

std::arch::global_asm!(
    ".pushsection .text.cryptvmm_pass, \"ax\", @progbits",
    ".globl cryptvmm_pass, cryptvmm_passed",
    ".hidden cryptvmm_pass, cryptvmm_passed",
    "cryptvmm_pass:",
    ".cfi_startproc",
    "mov rax, rdi",
    "mov r11, rsi",
    "mov rdi, [r11]",
    "mov rsi, [r11 + 8]",
    "mov rdx, [r11 + 16]",
    "mov r10, [r11 + 24]",
    "mov r8, [r11 + 32]",
    "mov r9, [r11 + 40]",
    "syscall",
    "cryptvmm_passed:",
    "ret",
    ".cfi_endproc",
    ".popsection",
);

unsafe extern "C" {
    fn cryptvmm_pass(number: c_long, arguments: &[usize; 6]) -> isize;
    fn cryptvmm_passed();
}

/// Makes a call of the program's, and not of ours. Its seccomp filter tells them by [`pass_site`].
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn pass(number: c_long, arguments: [usize; 6]) -> isize {
    // SAFETY: the caller vouches for the call.
    unsafe { cryptvmm_pass(number, &arguments) }
}

/// The instruction pointer that the kernel sees for [`pass`].
pub fn pass_site() -> usize {
    (cryptvmm_passed as *const ()).addr()
}

/// An error, as a call's result.
pub const fn failure(code: c_int) -> isize {
    -(code as isize)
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

/// Whether the page of `address` can be read, which the kernel says without a crash.
pub fn is_readable(address: usize) -> bool {
    // The kernel reads the new mask before it finds that there is no such operation.
    let page = address - address % PAGE_SIZE;
    // SAFETY: the call fails either way.
    let result = unsafe { call(libc::SYS_rt_sigprocmask, [usize::MAX, page, 0, 8]) };
    page != 0 && result != failure(libc::EFAULT)
}

/// What the program has at `address`, if the kernel could read it.
///
/// # Safety
/// Any bytes are a valid `T`, which is no larger than a page.
pub unsafe fn read<T>(address: usize) -> Option<T> {
    let last = address.checked_add(size_of::<T>() - 1)?;
    // SAFETY: both ends can be read.
    (is_readable(address) && is_readable(last))
        .then(|| unsafe { with_exposed_provenance::<T>(address).read_unaligned() })
}

/// Tells the server that a mapping is the pager's, and holds nothing of the program's.
pub fn mark_as_ours(pages: Range<usize>) {
    for advice in memory_backend::space::OWN_MARKS {
        // SAFETY: this advice changes no contents.
        unsafe { call(libc::SYS_madvise, [pages.start, pages.len(), word(advice)]) };
    }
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
