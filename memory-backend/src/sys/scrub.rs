//! Removes what the cipher and `memcpy` leave in caches, on the stack and in registers.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _mm_clflush, _mm_mfence};
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use super::key_device::{self, KeyDevice};
use super::key_requests::{HOLD_OWN, HOLD_THREAD};
use super::registers::{self, InUse};

/// How much stack below its caller [`scrubbed`] overwrites. A test in `cipher` checks that it is
/// enough.
const STACK_DEPTH: usize = if cfg!(debug_assertions) { 32 } else { 12 } << 10;
const DEEP: usize = 128 << 10;
const CACHE_LINE: usize = 64;

/// Proof that the stack and registers in use will be scrubbed. Every key carries one, and so cannot
/// leave the closure that was given it, or its thread.
#[derive(Clone, Copy)]
pub struct Scrubbed<'stack>(PhantomData<*const &'stack ()>);

impl Scrubbed<'_> {
    /// [`scrubbed`], to the depth of [`scrubbed_deeply`].
    pub(crate) fn deeply<T>(work: impl FnOnce(Scrubbed<'_>) -> T) -> T {
        scrubbed_deeply(|| work(Scrubbed(PhantomData)))
    }

    /// For the control of a search for keys.
    #[cfg(test)]
    pub(crate) fn falsely() -> Self {
        Self(PhantomData)
    }
}

/// Runs `work` on stack that cannot be swapped, then clears that stack and the vector registers,
/// also if `work` panics.
pub fn scrubbed<T>(work: impl FnOnce(Scrubbed<'_>) -> T) -> T {
    scrubbed_to::<STACK_DEPTH, T>(|| work(Scrubbed(PhantomData)))
}

/// Runs `work`, which handles secrets, on stack that cannot be swapped. Then clears 128 KiB of that
/// stack, the vector registers and the kernel's copy of them, also if `work` panics. What it frees on
/// the heap is for the program's allocator to wipe.
pub fn scrubbed_deeply<T>(work: impl FnOnce() -> T) -> T {
    let _registers = InUse::at_length();
    scrubbed_to::<DEEP, T>(work)
}

/// The same for `DEPTH` bytes of stack, where so much would take too long. The kernel's copy is left
/// for [`overwrite_saved_registers`](crate::host::overwrite_saved_registers).
#[inline(always)]
pub fn scrubbed_to<const DEPTH: usize, T>(work: impl FnOnce() -> T) -> T {
    struct Scrub<const DEPTH: usize>;
    impl<const DEPTH: usize> Drop for Scrub<DEPTH> {
        #[inline(always)]
        fn drop(&mut self) {
            registers::zero();
            with_stack_below(clear::<DEPTH>);
        }
    }

    #[inline(never)]
    fn one_frame_down<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    with_stack_below(|stack: &mut Stack<DEPTH>| lock_once(stack.as_ptr().addr(), DEPTH));
    // It ends last, for a signal would write the registers to the stack.
    let _registers = InUse::briefly();
    let _scrub = Scrub::<DEPTH>;
    one_frame_down(work)
}

type Stack<const DEPTH: usize> = MaybeUninit<[u8; DEPTH]>;

#[inline(never)]
fn with_stack_below<const DEPTH: usize>(action: fn(&mut Stack<DEPTH>)) {
    action(&mut Stack::uninit());
}

fn clear<const DEPTH: usize>(stack: &mut Stack<DEPTH>) {
    let start = stack.as_mut_ptr().cast();
    // SAFETY: `stack` is valid for writes of its size.
    unsafe { libc::explicit_bzero(start, DEPTH) }
    // A busy thread's stack reaches DRAM soon enough, but after other work than paging it may sleep.
    if DEPTH != STACK_DEPTH {
        // SAFETY: as above.
        unsafe { flush(start.cast(), DEPTH) }
    }
}

fn lock_once(start: usize, len: usize) {
    thread_local! {
        /// The part of its stack that this thread has locked, and in which of the module's epochs.
        static LOCKED: Cell<(usize, usize, u32)> = const { Cell::new((usize::MAX, 0, 0)) };
    }
    let ((low, high, then), now) = (LOCKED.get(), key_device::epoch());
    if start < low || start + len > high || then != now {
        let (low, high) = (low.min(start), high.max(start + len));
        LOCKED.set((low, high, now));
        // A refusal is harmless: set-up has checked that either the limit has room for stacks or
        // the host has no swap.
        // SAFETY: `mlock` changes no memory, and fails on a range that is not mapped.
        unsafe { libc::mlock(low as *const _, high - low) };
        // The module holds the stack, and wipes this thread's saved registers. A refusal is harmless
        // until the process is killed in the middle of the cipher.
        KeyDevice::hold_if_in_use(low..high, HOLD_OWN | HOLD_THREAD);
    }
}

/// Writes a range back from every cache, so that DRAM holds what was last stored.
///
/// # Safety
/// The range must be mapped.
pub(super) unsafe fn flush(start: *const u8, len: usize) {
    #[allow(unused_unsafe, reason = "CPUID is safe only in newer compilers")]
    static HAS_CLFLUSHOPT: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: every x86-64 CPU has CPUID.
        unsafe { __cpuid_count(0, 0).eax >= 7 && __cpuid_count(7, 0).ebx & (1 << 23) != 0 }
    });
    let unordered = *HAS_CLFLUSHOPT;
    let before = start.addr() % CACHE_LINE;
    let first = start.wrapping_sub(before);
    let lines = (0..if len == 0 { 0 } else { before + len }).step_by(CACHE_LINE);
    for line in lines.map(|at| first.wrapping_add(at)) {
        if unordered {
            // SAFETY: the CPU has the instruction, and the caller vouches for the address.
            unsafe { asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags)) }
        } else {
            // SAFETY: the caller vouches for the address.
            unsafe { _mm_clflush(line) }
        }
    }
    // SAFETY: every x86-64 CPU has SSE2.
    unsafe { _mm_mfence() }
}
