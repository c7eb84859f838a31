//! One behaviour of the pager each.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use memory_backend::{
    AccessError, Config, EncryptedMemory, MAX_BUFFER, Memory, PAGE_SIZE, Recency, ResizeError,
};

use crate::{WORDS, assert_filled, eventually, fill, memory, protected, rerun, words};

struct AlwaysUsed;

impl Recency for AlwaysUsed {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> std::io::Result<()> {
        (0..50).chain([usize::MAX]).for_each(touched);
        Ok(())
    }
}

#[test]
fn pages_of_zeros_take_no_ciphertext() {
    let memory = memory(4096, 128, 1);
    for word in words(&memory).iter().step_by(WORDS) {
        assert_eq!(word.swap(0, Relaxed), 0);
    }
    assert!(memory.stats().evictions > 3900);
    assert_eq!(memory.stats().crypt, 0);

    memory.write(0, &[1]).unwrap();
    assert_eq!(memory.stats().crypt, 1);
    assert_ne!(memory.hook_ciphertext(0), [0; PAGE_SIZE]);
    memory.write(0, &[0]).unwrap();
    assert_eq!(memory.stats().crypt, 0);
    assert_eq!(memory.hook_ciphertext(0), [0; PAGE_SIZE]);
}

#[test]
fn a_sequential_pass_is_read_ahead() {
    let memory = memory(16_384, 1024, 1);
    fill(&memory);
    assert_filled(&memory);
    let stats = memory.stats();
    assert!(stats.faults < 2 * 16_384 / 8, "{stats:?}");
}

#[test]
fn a_scattered_order_that_repeats_is_prefetched_inside_the_budget() {
    let memory = memory(65_536, 512, 1);
    fill(&memory);
    let before = memory.stats();
    for page in (0..1000)
        .map(|step| step * 7919 % 16_381)
        .cycle()
        .take(30_000)
    {
        assert_eq!(words(&memory)[page * WORDS].load(Relaxed), page as u64 + 1);
    }
    let stats = memory.stats();
    // It takes 5,300 to 6,100, as the evictor's timing has it. With no guesses, over half of the
    // 30,000 would fault.
    assert!(stats.faults - before.faults < 9000, "{stats:?}");
    assert!(stats.peak <= 512 && memory.count_frames().unwrap() <= 512);
}

#[test]
fn a_rule_never_overrides_a_request() {
    let memory = memory(16, 128, 1);
    assert!(memory.resize(1).is_err());
    assert_eq!((memory.adjust(300), memory.stats().pages), (Ok(true), 300));
    memory.resize(200).unwrap();
    assert_eq!((memory.adjust(400), memory.stats().pages), (Ok(false), 200));
}

#[test]
fn the_evictor_frees_frames_before_a_fault_needs_them() {
    let memory = memory(4096, 1024, 1);
    // Fewer than the 1000 frames there are, so no fault has to evict.
    for page in 0..999 {
        words(&memory)[page * 3 * WORDS].store(1, Relaxed);
    }
    eventually(|| memory.stats().resident <= 1000 - 4);
}

#[test]
fn a_clear_larger_than_the_memory_seals_nothing() {
    let memory = memory(512, usize::MAX, 1);
    fill(&memory);
    assert_eq!((memory.stats().resident, memory.stats().crypt), (512, 0));
}

#[test]
fn a_resize_holds_on_return_and_starts_the_peak_again() {
    let memory = memory(8192, 4096, 1);
    fill(&memory);
    assert!(memory.count_frames().unwrap() > 3800 && memory.stats().peak > 4000);
    memory.resize(128).unwrap();
    assert!(memory.count_frames().unwrap() <= 128 && memory.stats().peak <= 128);

    let too_small = memory.resize(127).unwrap_err();
    assert!(matches!(too_small, ResizeError::TooSmall { min: 128, .. }));
    assert_eq!(memory.stats().pages, 128);

    memory.resize(2048).unwrap();
    assert_filled(&memory);
    assert!((1800..=2048).contains(&memory.count_frames().unwrap()));
}

#[test]
fn a_seal_empties_clear_and_loses_nothing() {
    let memory = memory(4096, 3000, 1);
    fill(&memory);
    memory.seal().unwrap();
    assert_eq!((memory.stats().resident, memory.stats().crypt), (0, 4096));
    assert!(memory.hook_mapped_pages().is_empty());
    assert_filled(&memory);
}

#[test]
fn idle_pages_are_sealed_although_clear_has_room_and_used_ones_stay() {
    let make = |idle| protected((512, 1024, 1), |p| p.seal_idle_after = idle);
    let (memory, control) = (make(Some(Duration::from_millis(40))), make(None));
    memory.set_recency(Some(Box::new(AlwaysUsed)));
    fill(&control);
    fill(&memory);
    // A page counts as sealed a moment before its frame has gone.
    let only_the_used = || memory.hook_mapped_pages().into_iter().eq(0..50);
    eventually(|| memory.stats().crypt == 512 - 50 && only_the_used());
    assert_eq!(control.stats().resident, 512);
    assert_filled(&memory);
}

#[test]
fn pages_reported_as_used_stay_in_clear() {
    let refaults = |source: Option<Box<dyn Recency>>| {
        let memory = memory(4096, 1024, 1);
        memory.set_recency(source);
        let mut rng = fastrand::Rng::with_seed(7);
        let mut refaults = 0;
        for round in 0..40 {
            let mapped = memory.hook_mapped_pages();
            let missing = (0..50).filter(|page| !mapped.contains(page)).count();
            refaults += if round < 10 { 0 } else { missing };
            for page in (0..50).chain((0..1000).map(|_| rng.usize(50..4096))) {
                words(&memory)[page * WORDS].load(Relaxed);
            }
        }
        refaults
    };
    let (with, without) = (refaults(Some(Box::new(AlwaysUsed))), refaults(None));
    assert!(with * 4 < without, "{with} against {without}");
}

#[test]
fn system_calls_can_read_and_write_sealed_pages() {
    use std::io::{Read, Write};
    let memory = memory(16, 128, 1);
    memory.write(0, b"through the kernel").unwrap();
    // SAFETY: the range is valid while `memory` lives, and nothing else uses it.
    let bytes = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr(), memory.size()) };
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&bytes[..18]).unwrap();
    reader.read_exact(&mut bytes[40_000..40_018]).unwrap();
    assert_eq!(&bytes[40_000..40_018], b"through the kernel");
}

#[test]
fn bad_sizes_and_ranges_are_refused() {
    for size in [0, 100, 1 << 43] {
        let error = EncryptedMemory::new(Config::new(size)).err().unwrap();
        assert!(error.to_string().contains("not a usable size"));
    }
    let memory = memory(4, 128, 1);
    for offset in [4 * PAGE_SIZE - 1, usize::MAX] {
        let refused = Err(AccessError::OutOfRange { offset, len: 2 });
        assert_eq!(memory.write(offset, &[1, 1]), refused);
        assert_eq!(memory.buffer(2).unwrap().load(0..2, offset), refused);
    }
    assert!(memory.discard(3..5).is_err());
    assert!(memory.buffer(MAX_BUFFER + 1).is_err());
    assert_eq!(memory.stats().crypt, 0);
}

#[test]
fn metadata_is_within_one_percent() {
    for pages in [1 << 14, 1 << 16, 1 << 21] {
        let memory = memory(pages, 1024, 1);
        let bytes = memory.stats().metadata_bytes;
        assert!((24 * pages..=memory.size() / 100).contains(&bytes));
    }
}

struct Counting;
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn faults_allocate_nothing() {
    if std::env::var_os("CHILD").is_none() {
        let output = rerun("alone");
        return assert!(output.status.success(), "{output:?}");
    }
    let memory = memory(8192, 256, 1);
    fill(&memory);
    let before = ALLOCATIONS.load(Relaxed);
    assert!(before > 0);
    for step in 0..20_000 {
        words(&memory)[step * 37 % 8192 * WORDS].load(Relaxed);
    }
    assert_filled(&memory);
    // A thread allocates once, the first time it waits for a lock.
    assert!(ALLOCATIONS.load(Relaxed) - before < 10);
    assert!(memory.stats().faults > 10_000);
}

#[test]
fn a_page_that_is_announced_comes_in_with_no_fault_and_inside_the_bound() {
    let memory = memory(1024, 128, 1);
    for page in 0..1024 {
        memory.write(page * PAGE_SIZE, &page.to_le_bytes()).unwrap();
    }
    for page in (0..1024).rev() {
        memory.prefetch(page * PAGE_SIZE + 100).unwrap();
        assert_eq!(words(&memory)[page * WORDS].load(Relaxed), page as u64);
    }
    let stats = memory.stats();
    assert!(
        stats.faults < 64 && stats.prefetched >= 1024 && stats.peak <= 128,
        "{stats:?}"
    );
    assert!(memory.prefetch(memory.size()).is_err());
    crate::lock(&memory, &[]);
    assert_eq!(memory.prefetch(0), Err(AccessError::Locked));
}
