//! The floor for a random fault: a userfaultfd loop that makes the pager's moves, and nothing else.
//!
//! Its handler is placed as the pager is for such faults: on a thread of its own, wherever the
//! scheduler likes, and evicting four pages itself after every fourth answer.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Error, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Instant;

use memory_backend::{Memory, PAGE_SIZE, PlainMemory};

const UFFDIO_API: u32 = 0xC018_AA3F;
const UFFDIO_REGISTER: u32 = 0xC020_AA00;
const UFFDIO_MOVE: u32 = 0xC028_AA05;
const USER_MODE_ONLY: i32 = 1;
const FEATURE_MOVE: u64 = 1 << 16;
const BATCH: usize = 4;

/// Microseconds for each fault, when `order` is written to in a region of `pages` with `frames`.
pub fn time_faults(pages: usize, frames: usize, order: &[usize]) -> f64 {
    let map = |pages| PlainMemory::new(pages * PAGE_SIZE).expect("memory");
    let (region, slots) = (map(pages + 1), map(frames));
    let address = |memory: &PlainMemory, page| (memory.as_ptr().addr() + page * PAGE_SIZE) as u64;
    (0..frames).for_each(|slot| crate::touch(&slots, slot));
    // SAFETY: the call takes only flags.
    let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) };
    assert!(fd >= 0, "userfaultfd: {}", Error::last_os_error());
    // SAFETY: the descriptor is new.
    let uffd = unsafe { File::from_raw_fd(fd.try_into().expect("a descriptor")) };
    let call = |request: u32, words: &mut [u64]| {
        // SAFETY: each request takes a struct of as many words as it is given here, and changes
        // only the two mappings.
        let result = unsafe { libc::ioctl(uffd.as_raw_fd(), request as _, words.as_mut_ptr()) };
        assert_eq!(result, 0, "{request:#x}: {}", Error::last_os_error());
    };
    call(UFFDIO_API, &mut [0xAA, FEATURE_MOVE, 0]);
    for memory in [&region, &slots] {
        let mut missing_pages = [address(memory, 0), memory.size() as u64, 1, 0];
        call(UFFDIO_REGISTER, &mut missing_pages);
    }

    let serve = || {
        let shift = |to, from| call(UFFDIO_MOVE, &mut [to, from, PAGE_SIZE as u64, 0, 0]);
        let (mut mapped, mut free, mut faults) = (VecDeque::new(), frames, 0);
        loop {
            let mut message = [0; 32];
            (&uffd).read_exact(&mut message).expect("a fault");
            let page = u64::from_ne_bytes(std::array::from_fn(|byte| message[16 + byte]));
            (free, faults) = (free - 1, faults + 1);
            shift(page, address(&slots, free));
            mapped.push_back(page);
            if free < BATCH {
                for old in mapped.drain(..BATCH) {
                    shift(address(&slots, free), old);
                    free += 1;
                }
            }
            if page == address(&region, pages) {
                return faults;
            }
        }
    };
    std::thread::scope(|scope| {
        let handler = scope.spawn(serve);
        // The page tables exist before the clock starts, as ours do after the fill.
        let warm_up = (0..pages).step_by(512);
        warm_up.clone().for_each(|page| crate::touch(&region, page));
        let start = Instant::now();
        order.iter().for_each(|&page| crate::touch(&region, page));
        let spent = start.elapsed();
        crate::touch(&region, pages);
        let faults: usize = handler.join().expect("the handler");
        spent.as_secs_f64() * 1e6 / (faults - warm_up.len() - 1) as f64
    })
}
