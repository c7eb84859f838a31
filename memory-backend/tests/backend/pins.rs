//! Pages that the kernel holds in place. Only `UFFDIO_MOVE` can see them.

use std::sync::atomic::Ordering::Relaxed;

use memory_backend::{ActionError, EncryptedMemory, LockKey, Memory, PAGE_SIZE, ResizeError};

use crate::misreported_moves::CANNOT_UNPROTECT;
use crate::{WORDS, assert_filled, fill, is_alone, memory, words};

/// Holds pages in place as a device's DMA would, by registering them with an io_uring.
struct Pin(#[expect(dead_code)] std::os::fd::OwnedFd);

impl Pin {
    fn new(memory: &EncryptedMemory, pages: std::ops::Range<usize>) -> Self {
        use std::os::fd::FromRawFd;
        let mut parameters = [0u64; 15];
        let range = libc::iovec {
            iov_base: memory.as_ptr().wrapping_add(pages.start * PAGE_SIZE).cast(),
            iov_len: pages.len() * PAGE_SIZE,
        };
        // SAFETY: both calls get arguments of the sizes they expect; the descriptor is new.
        unsafe {
            let ring = libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr());
            assert!(ring >= 0, "io_uring: {}", std::io::Error::last_os_error());
            let pinned = libc::syscall(libc::SYS_io_uring_register, ring, 0, &range, 1);
            assert_eq!(pinned, 0, "{}", std::io::Error::last_os_error());
            Self(std::os::fd::OwnedFd::from_raw_fd(ring as i32))
        }
    }
}

#[test]
fn pinned_pages_are_passed_over_and_block_only_a_shrink_below_them() {
    let memory = memory(2048, 512, 1);
    let pin = Pin::new(&memory, 100..300);
    fill(&memory);
    assert_filled(&memory);
    let mapped = memory.hook_mapped_pages();
    assert!((100..300).all(|page| mapped.contains(&page)));

    assert_eq!(memory.resize(128), Err(ResizeError::Pinned));
    assert_eq!(memory.stats().pages, 512);
    drop(pin);
    memory.resize(128).unwrap();
    assert_filled(&memory);
}

#[test]
fn a_seal_or_lock_that_pins_defeat_says_so_and_loses_nothing() {
    let memory = memory(2048, 512, 1);
    let _pin = Pin::new(&memory, 100..101);
    fill(&memory);
    let key = LockKey::generate().unwrap();
    assert_eq!(memory.lock(key, b"state"), Err(ActionError::Pinned));
    assert_filled(&memory);
    assert_eq!(memory.seal(), Err(ActionError::Pinned));
    assert_eq!(memory.hook_mapped_pages(), [100]);
    assert_filled(&memory);
}

#[test]
fn a_wipe_reaches_a_pinned_page_where_write_protection_cannot_be_lifted() {
    if !is_alone() {
        return;
    }
    let memory = memory(2048, 512, 1);
    let _pin = Pin::new(&memory, 100..101);
    fill(&memory);
    let word = &words(&memory)[100 * WORDS];
    assert_eq!(word.load(Relaxed), 101);
    CANNOT_UNPROTECT.store(true, Relaxed);
    memory.wipe().unwrap();
    assert_eq!(word.load(Relaxed), 0);
}
