//! Encrypted memory on the real kernel's userfaultfd.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

mod fail_closed;
mod model;
mod paging;
mod residue;

use std::sync::atomic::AtomicU64;

use memory_backend::{Config, EncryptedMemory, Memory, PAGE_SIZE};

const WORDS: usize = PAGE_SIZE / 8;

fn memory(pages: usize, clear_pages: usize, threads: usize) -> EncryptedMemory {
    let mut config = Config::new(pages * PAGE_SIZE);
    (config.clear_pages, config.threads) = (clear_pages, threads);
    EncryptedMemory::new(config).unwrap()
}

/// The memory as a vCPU sees it.
fn words(memory: &EncryptedMemory) -> &[AtomicU64] {
    // SAFETY: the range is valid while `memory` lives, and atomics may be shared.
    unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.size() / 8) }
}

/// Runs the calling test again in a process of its own, with `CHILD` set to `role`.
fn rerun(role: &str) -> std::process::Output {
    let test = std::thread::current().name().unwrap().to_owned();
    std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .env("CHILD", role)
        .output()
        .unwrap()
}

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
