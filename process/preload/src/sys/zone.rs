//! Keeps the pager's heap, tables and arena far from the program's mappings.
//!
//! A program with one thread may take a hole that it has made for its own, and map over it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_backend::PAGE_SIZE;

use super::mapping::mark_as_ours;
use super::raw::{as_libc, is_error, syscall, word};

/// The zone is this long, and ends as far below this library.
const SIZE: usize = 1 << 41;
/// The kernel gives huge pages only to what is aligned to them.
const HUGE_PAGE: usize = 2 << 20;

/// The bytes that have been handed out. It goes round, and the kernel chooses if a place is taken.
static USED: AtomicUsize = AtomicUsize::new(0);

/// The second libc's `mmap`.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe extern "C" fn map(
    wanted: usize,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> isize {
    let alignment = if len >= HUGE_PAGE {
        HUGE_PAGE
    } else {
        PAGE_SIZE
    };
    let zone = (map as *const ()).addr().saturating_sub(2 * SIZE);
    let used = USED.fetch_add((len % SIZE).next_multiple_of(PAGE_SIZE) + alignment, SeqCst);
    let place = if wanted == 0 {
        (zone + used % SIZE).next_multiple_of(alignment)
    } else {
        wanted
    };
    let arguments = [place, len, word(access), word(flags), word(file), offset];
    // SAFETY: the caller vouches for the call, and an address that it has not fixed is only a hint.
    let start = unsafe { syscall(libc::SYS_mmap, arguments) };
    if !is_error(start) {
        mark_as_ours(start.cast_unsigned()..start.cast_unsigned() + len);
    }
    as_libc(start)
}
