//! Some kernels move pages, wake nobody, and report that the target is in use.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memory_backend::PAGE_SIZE;
use memory_backend::hooks::MISREPORTS;
use memory_backend::space::{Answer, Space, Wake};

use crate::hosts::own_policy;
use crate::{WORDS, assert_filled, fill, is_alone, memory};

const PAGES: usize = 1024;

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
    let mut space = unsafe { Space::new(256) }.unwrap();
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
