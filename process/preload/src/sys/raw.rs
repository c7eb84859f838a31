//! System calls by number, and their arguments and results.

use std::arch::asm;
use std::ffi::{c_int, c_long};

use memory_backend::PAGE_SIZE;
use memory_backend::space::OWN_MARKS;

/// Makes one of the calls that are [harmless](is_harmless). Returns the result, or the negated error.
#[inline(always)]
pub fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> isize {
    assert!(is_harmless(number, six(&arguments)));
    // SAFETY: it has no conditions.
    unsafe { syscall(number, arguments) }
}

/// The same, as a call of the program's. Its seccomp filter tells them by [`pass_site`].
#[inline(always)]
pub fn pass<const N: usize>(number: c_long, arguments: [usize; N]) -> isize {
    assert!(is_harmless(number, six(&arguments)));
    // SAFETY: it has no conditions.
    unsafe { syscall_as_program(number, arguments) }
}

/// Whether a call changes no memory, no mapping and no descriptor of this process. It may read at any
/// address, for the kernel checks that.
#[inline(always)]
fn is_harmless(number: c_long, [a, b, c, d, e, _]: [usize; 6]) -> bool {
    match number {
        libc::SYS_execve | libc::SYS_execveat | libc::SYS_exit_group => true,
        libc::SYS_getpid | libc::SYS_gettid | libc::SYS_setsid | libc::SYS_shmget => true,
        libc::SYS_mlock2 | libc::SYS_mlockall | libc::SYS_msync | libc::SYS_write => true,
        libc::SYS_fcntl => matches!(int(b), libc::F_GETFD | libc::F_GETFL | libc::F_GETPIPE_SZ),
        libc::SYS_madvise => int(c) == libc::MADV_POPULATE_READ || OWN_MARKS.contains(&int(c)),
        libc::SYS_prctl => matches!(int(a), libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_SECCOMP),
        libc::SYS_seccomp => a == libc::SECCOMP_SET_MODE_FILTER as usize,
        libc::SYS_shmctl => int(b) == libc::IPC_RMID,
        // With no length.
        libc::SYS_mmap | libc::SYS_mseal => b == 0,
        // With nowhere to write.
        libc::SYS_rt_sigprocmask => c == 0,
        libc::SYS_wait4 => b == 0 && d == 0,
        libc::SYS_waitid => c == 0 && e == 0,
        _ => false,
    }
}

/// The arguments that are not given are 0.
#[inline(always)]
pub fn six(given: &[usize]) -> [usize; 6] {
    std::array::from_fn(|nth| given.get(nth).copied().unwrap_or(0))
}

/// # Safety
/// The call's own conditions hold.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: c_long, arguments: [usize; N]) -> isize {
    let [a, b, c, d, e, f] = six(&arguments);
    let result;
    // SAFETY: the caller vouches for the call, and the clobbers are the kernel's.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f,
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

/// # Safety
/// The call's own conditions hold.
pub unsafe fn syscall_as_program<const N: usize>(number: c_long, arguments: [usize; N]) -> isize {
    // SAFETY: the caller vouches for the call.
    unsafe { cryptvmm_pass(number, &six(&arguments)) }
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

/// The low half of an argument.
#[expect(clippy::cast_possible_truncation, reason = "C's int")]
pub const fn int(value: usize) -> c_int {
    value.cast_signed() as c_int
}

pub fn is_error(result: isize) -> bool {
    (-4095..0).contains(&result)
}

/// Turns a result into libc's form: an error goes to `errno`.
pub fn as_libc(result: isize) -> isize {
    if !is_error(result) {
        return result;
    }
    nix::errno::Errno::set_raw(-int(result.cast_unsigned()));
    -1
}

/// The same, for Rust.
pub fn as_io(result: isize) -> std::io::Error {
    std::io::Error::from_raw_os_error(-int(result.cast_unsigned()))
}

/// The address of the calling thread's control block. Its thread-local storage lies below.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI puts the block's own address at its start.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Whether the page of `address` can be read, which the kernel says without a crash.
pub fn is_readable(address: usize) -> bool {
    // The kernel reads the new mask before it finds that there is no such operation.
    let page = address - address % PAGE_SIZE;
    let result = call(libc::SYS_rt_sigprocmask, [usize::MAX, page, 0, 8]);
    page != 0 && result != failure(libc::EFAULT)
}
