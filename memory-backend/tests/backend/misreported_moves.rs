//! Some kernels move pages, wake nobody, and report that the target is in use.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use linux_raw_sys::general::uffdio_move;
use memory_backend::PAGE_SIZE;
use memory_backend::space::{Answer, Program, Space, Wake};

use crate::hosts::own_policy;
use crate::{WORDS, assert_filled, fill, is_alone, memory};

const PAGES: usize = 1024;

/// So many more of this process's moves will be misreported.
static MISREPORTS: AtomicUsize = AtomicUsize::new(0);
/// Whether this process's kernel seems to have no write protection.
pub static CANNOT_UNPROTECT: AtomicBool = AtomicBool::new(false);

/// Takes the place of libc's in this program. Before a move that is to be misreported, it moves the
/// first half and wakes nobody.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: i32, request: u64, argument: *mut uffdio_move) -> i32 {
    const UFFDIO_MOVE: u64 = 0xC028_AA05;
    const UFFDIO_WRITEPROTECT: u64 = 0xC018_AA06;
    const DONT_WAKE: u64 = 1;
    let is_refused = request == UFFDIO_WRITEPROTECT && CANNOT_UNPROTECT.load(Relaxed);
    let file = if is_refused { -1 } else { file };
    // SAFETY: it is the caller's call, or a part of it.
    let call = |argument: *mut uffdio_move| unsafe {
        libc::syscall(libc::SYS_ioctl, file, request, argument)
    };
    if request == UFFDIO_MOVE && MISREPORTS.load(Relaxed) > 0 {
        // SAFETY: that is the type of this request's argument.
        let mut half = unsafe { *argument };
        half.len = (half.len / 2).next_multiple_of(PAGE_SIZE as u64);
        half.mode = DONT_WAKE;
        if call(&raw mut half) == 0 {
            MISREPORTS.fetch_sub(1, Relaxed);
        }
    }
    call(argument) as i32
}

/// Runs `work` with every move misreported.
fn misreporting(work: impl FnOnce()) {
    MISREPORTS.store(usize::MAX, Relaxed);
    work();
    assert!(usize::MAX - MISREPORTS.load(Relaxed) > PAGES / 4);
}

#[test]
fn a_memory_loses_no_page_and_no_wake_up() {
    if !is_alone() {
        return;
    }
    let memory = memory(PAGES, 256, 1);
    misreporting(|| {
        fill(&memory);
        assert_filled(&memory);
        assert!(memory.count_frames().unwrap() <= 256);
        memory.wipe().unwrap();
        assert_eq!(memory.count_frames().unwrap(), crate::BOUNCE_FRAMES);
    });
}

#[test]
fn a_space_loses_no_page_and_no_wake_up() {
    if !is_alone() {
        return;
    }
    // SAFETY: it is given one new mapping, which this thread never touches.
    let mut space = Space::new(unsafe { Program::new() }, 256).unwrap();
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let [protection, flags] = [protection, flags].map(|bits| usize::try_from(bits).unwrap());
    let answer = space.mmap([0, PAGES * PAGE_SIZE, protection, flags]);
    let Ok(Answer::Done(Ok(start))) = answer else {
        panic!("no mapping");
    };
    let start = std::ptr::with_exposed_provenance::<u8>(start);
    assert_ne!(own_policy(start), Some(libc::MPOL_DEFAULT));
    // SAFETY: the range stays mapped, and atomics may be shared.
    let words: &[AtomicU64] = unsafe { std::slice::from_raw_parts(start.cast(), PAGES * WORDS) };

    misreporting(|| {
        let (done, working) = std::io::pipe().unwrap();
        let program = std::thread::spawn(move || {
            let _working = working;
            let pages = || words.iter().step_by(WORDS).zip(1..);
            pages().for_each(|(word, value)| word.store(value, Relaxed));
            pages().all(|(word, value)| word.load(Relaxed) == value)
        });
        while !matches!(
            space.serve_until(Some(done.as_fd())).unwrap(),
            Wake::Readable
        ) {}
        assert!(program.join().unwrap());
    });
}
