//! Paged bytes for an `exec`. That may be a child of `vfork`, so it never frees them if it succeeds.

use std::cell::Cell;
use std::ptr::with_exposed_provenance_mut;

use super::raw::is_error;

thread_local! {
    /// The address and length of a mapping. A child of `vfork` leaves it to the thread that started
    /// it, which uses it again.
    static ROOM: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// The way to the space, which is trusted to do as `mmap` and `munmap` do.
pub trait Paging {
    /// The address of new private bytes, or the negated error.
    fn map(&self, len: usize) -> isize;
    fn unmap(&self, start: usize, len: usize);
}

/// Lends `work` so many zeros. It must not come back to this module.
pub fn with(paging: &impl Paging, len: usize, work: impl FnOnce(&mut [u8]) -> isize) -> isize {
    if ROOM.get().1 < len {
        release(paging);
        match paging.map(len) {
            error if is_error(error) => return error,
            start => ROOM.set((start.cast_unsigned(), len)),
        }
    }
    let start = with_exposed_provenance_mut(ROOM.get().0);
    // SAFETY: the mapping has that many bytes, and is this thread's alone.
    let room = unsafe { std::slice::from_raw_parts_mut(start, len) };
    room.fill(0);
    work(room)
}

/// Unmaps the calling thread's room, if it has one.
pub fn release(paging: &impl Paging) {
    if let (start, len @ 1..) = ROOM.take() {
        paging.unmap(start, len);
    }
}
