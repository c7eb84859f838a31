//! The same tests, paged as on a kernel before Linux 6.8.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

#[path = "backend/fail_closed.rs"]
mod fail_closed;
#[path = "backend/hosts.rs"]
mod hosts;
#[path = "backend/keys.rs"]
mod keys;
#[path = "backend/lock.rs"]
mod lock;
#[path = "backend/model.rs"]
mod model;
#[path = "backend/paging.rs"]
mod paging;
#[path = "backend/public.rs"]
mod public;
#[path = "backend/residue.rs"]
mod residue;
#[path = "backend/snapshot.rs"]
mod snapshot;
#[path = "backend/spill.rs"]
mod spill;
#[path = "backend/stuck.rs"]
mod stuck;
#[path = "backend/support.rs"]
mod support;

use support::*;

const PAGING: Option<memory_backend::Paging> = Some(memory_backend::Paging::Memfd);

#[test]
fn the_path_under_test_is_in_use() {
    assert_eq!(Some(memory(1, 128, 1).paging()), PAGING);
}

/// As reclaim or migration may.
#[test]
fn a_clear_page_that_the_kernel_has_unmapped_is_mapped_again() {
    use memory_backend::Memory;
    let memory = memory(16, 128, 1);
    fill(&memory);
    // SAFETY: the range is the memory's, and a shared mapping keeps its contents.
    let result = unsafe { libc::madvise(memory.as_ptr().cast(), 8 << 12, libc::MADV_DONTNEED) };
    assert_eq!(result, 0);
    let mut first = [0];
    memory.read(0, &mut first).unwrap();
    assert_eq!(first, [1]);
    assert_filled(&memory);
}
