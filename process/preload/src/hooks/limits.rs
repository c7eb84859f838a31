//! Shows the program its own share of the limits that also count the arena.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;

use process::launch::limits::{counts_the_arena, for_the_kernel, for_the_program};

use crate::sys::{self, address, failure, int};

/// The soft limit and the hard one.
type Limit = [u64; 2];

/// `prlimit`, if it is about such a limit of this process.
///
/// # Safety
/// `old` is null or may be written, as far as it is mapped.
pub unsafe fn change(process: c_int, resource: usize, new: usize, old: usize) -> Option<isize> {
    let is_ours = || process == 0 || sys::word(process) == sys::process_id();
    if !counts_the_arena(int(resource.cast_signed()).cast_unsigned()) || !is_ours() {
        return None;
    }
    // SAFETY: any bytes are a limit.
    let widened = unsafe { sys::read::<Limit>(new) }.map(|limit| limit.map(for_the_kernel));
    if new != 0 && widened.is_none() {
        return Some(failure(libc::EFAULT));
    }
    let new = widened.as_ref().map_or(0, |limit| address(limit));
    // SAFETY: the new limit is ours, and the kernel has just written the old one.
    unsafe {
        let result = sys::pass(libc::SYS_prlimit64, [0, resource, new, old, 0, 0]);
        if result == 0 && old != 0 {
            let old = with_exposed_provenance_mut::<Limit>(old);
            old.write_unaligned(old.read_unaligned().map(for_the_program));
        }
        Some(result)
    }
}
