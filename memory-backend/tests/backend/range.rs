//! A Clear that follows the work.

use std::sync::atomic::Ordering::Relaxed;

use memory_backend::{ClearRange, EncryptedMemory, ResizeError};

use crate::{WORDS, assert_filled, eventually, fill, memory, words};

const PAGES: usize = 8192;

/// Reads so many scattered pages. Returns the faults, and checks the bound by the kernel's account.
fn pass(memory: &EncryptedMemory, pages: usize) -> u64 {
    let before = memory.stats().faults;
    for page in (0..pages).map(|step| step * 7919 % PAGES) {
        assert_eq!(words(memory)[page * WORDS].load(Relaxed), page as u64 + 1);
    }
    assert!(memory.count_frames().unwrap() <= memory.stats().most_pages);
    memory.stats().faults - before
}

#[test]
fn it_grows_until_the_work_fits_never_passes_the_most_and_falls_back() {
    let memory = memory(PAGES, 256, 1);
    fill(&memory);
    memory.resize(ClearRange::new(256, 3000).unwrap()).unwrap();
    assert_eq!(memory.stats().pages, 256);
    eventually(|| pass(&memory, 700) == 0);
    eventually(|| pass(&memory, PAGES) > 0 && memory.stats().peak > 2500);
    eventually(|| memory.stats().pages == 256);
    assert!(memory.count_frames().unwrap() <= 256);
    assert!((2500..=3000).contains(&memory.stats().peak));
    assert_filled(&memory);
}

#[test]
fn a_size_ends_a_range_and_a_range_that_starts_too_low_is_refused() {
    let memory = memory(PAGES, 256, 1);
    fill(&memory);
    let refusal = memory.resize(ClearRange::new(127, 4096).unwrap());
    assert!(matches!(refusal, Err(ResizeError::TooSmall { .. })));
    memory.resize(ClearRange::new(256, 4096).unwrap()).unwrap();
    eventually(|| pass(&memory, PAGES) > 0 && memory.stats().pages == 4096);
    memory.resize(512).unwrap();
    assert!((0..3).all(|_| pass(&memory, PAGES) > 0));
    let stats = memory.stats();
    assert_eq!([stats.least_pages, stats.pages, stats.most_pages], [512; 3]);
    assert!(stats.peak <= 512);
}
