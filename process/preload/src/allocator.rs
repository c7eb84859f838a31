//! libc's allocator, but running out ends the program with the cause. Rust's own last words would
//! go to a descriptor that the pager does not have.
//!
//! It does without libc's `realloc`, whose `mremap` could put a block among the program's mappings.

use std::alloc::{GlobalAlloc, Layout, System};

use crate::pager::report::die;

#[global_allocator]
static ALLOCATOR: OrDie = OrDie;

struct OrDie;

fn or_die(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        die("the pager is out of memory: raise the limit on address space, data or mappings");
    }
    block
}

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for OrDie {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's conditions are the same.
        or_die(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_die(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
