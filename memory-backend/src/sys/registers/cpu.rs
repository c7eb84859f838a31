//! What a thread does to its own vector registers.

use std::arch::asm;
use std::mem::zeroed;
use std::sync::atomic::AtomicBool;

/// A sleep this short may be over before the thread has left its CPU. Each further one is longer.
const NAPS: [i64; 6] = [1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];

/// Sets every bit of the registers, given [`widths`] in `ecx`. The system call must follow in the same
/// block, for the compiler and libc zero the upper halves wherever they like.
macro_rules! set_all_bits {
    () => {
        r"
        cmp ecx, 1
        jb 3f
        je 2f
        .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
        vpternlogd zmm\n, zmm\n, zmm\n, 0xFF
        .endr
        jmp 4f
        2:
        .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
        vcmptrueps ymm\n, ymm\n, ymm\n
        .endr
        jmp 4f
        3:
        .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
        pcmpeqd xmm\n, xmm\n
        .endr
        4:"
    };
}

/// 0 for SSE alone, 1 with AVX, and 2 with AVX-512.
fn widths() -> u32 {
    u32::from(is_x86_feature_detected!("avx")) + u32::from(is_x86_feature_detected!("avx512f"))
}

/// Makes a system call while all bits of the registers are set, and then zeroes them. `has_ones` is
/// true meanwhile. Returns what the kernel does.
///
/// # Safety
/// The call must be sound with these arguments.
pub(super) unsafe fn call_with_ones(
    number: libc::c_long,
    arguments: [usize; 4],
    has_ones: &AtomicBool,
) -> isize {
    let result;
    // SAFETY: only registers that the CPU has are filled, and all are declared clobbered. The stores
    // of a byte are atomic, and the caller vouches for the call.
    unsafe {
        asm!(
            set_all_bits!(),
            "mov byte ptr [r8], 1", "syscall", "mov byte ptr [r8], 0",
            in("ecx") widths(),
            in("r8") has_ones.as_ptr(),
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            clobber_abi("C"),
        );
    }
    zero();
    result
}

/// Has the kernel save the registers while all their bits are set, and then zeroes them.
pub(super) fn sleep_with_ones() {
    let _has_slept = NAPS.into_iter().any(nap_with_ones);
    zero();
}

/// Returns whether the thread left its CPU. If a sandbox hides that, a millisecond counts as enough.
fn nap_with_ones(nanoseconds: i64) -> bool {
    let nap = [0, nanoseconds];
    // SAFETY: all zeros is a valid `rusage`.
    let mut usage: [libc::rusage; 2] = unsafe { zeroed() };
    let refusal: i64;
    // SAFETY: only registers that the CPU has are filled, and all are declared clobbered. The calls
    // read `nap` and write `usage`.
    unsafe {
        asm!(
            set_all_bits!(),
            "mov eax, {getrusage}", "mov edi, {thread}", "mov rsi, r8", "syscall",
            "mov eax, {sleep}", "mov edi, {clock}", "xor esi, esi", "xor r10d, r10d", "syscall",
            "mov eax, {getrusage}", "mov edi, {thread}", "mov rsi, r9", "syscall",
            getrusage = const libc::SYS_getrusage,
            thread = const libc::RUSAGE_THREAD,
            sleep = const libc::SYS_clock_nanosleep,
            clock = const libc::CLOCK_MONOTONIC,
            in("ecx") widths(),
            in("rdx") nap.as_ptr(),
            in("r8") usage.as_mut_ptr(),
            in("r9") usage.as_mut_ptr().add(1),
            lateout("rax") refusal,
            clobber_abi("C"),
        );
    }
    let [before, after] = usage.map(|it| it.ru_nvcsw + it.ru_nivcsw);
    after != before || (refusal != 0 && nanoseconds >= 1_000_000)
}

/// Zeroes every vector register: ring leaves round keys there, and `memcpy` leaves what it copied.
pub(in crate::sys) fn zero() {
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has these registers, and they are declared clobbered.
        unsafe {
            asm!(
                ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                r"vpxord zmm\n, zmm\n, zmm\n",
                ".endr",
                clobber_abi("C"),
            );
        }
    }
    if is_x86_feature_detected!("avx") {
        // SAFETY: as above.
        unsafe { asm!("vzeroall", clobber_abi("C")) }
    } else {
        // SAFETY: every x86-64 CPU has these registers, and they are declared clobbered.
        unsafe {
            asm!(
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                r"pxor xmm\n, xmm\n",
                ".endr",
                clobber_abi("C"),
            );
        }
    }
}
