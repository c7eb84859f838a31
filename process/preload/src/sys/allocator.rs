//! libc's allocator, but running out ends the program with the cause. Rust's own last words would
//! go to a descriptor that the pager does not have.
//!
//! It does without libc's `realloc`, whose `mremap` could put a block among the program's mappings.

use std::alloc::{GlobalAlloc, Layout, System};

/// It calls this function when memory runs out.
pub struct Allocator(pub fn() -> !);

impl Allocator {
    fn or_die(&self, block: *mut u8) -> *mut u8 {
        if block.is_null() { self.0() } else { block }
    }
}

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's conditions are the same.
        self.or_die(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.or_die(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
