//! What the tests share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memory_backend::{Config, EncryptedMemory, LockKey, Memory, PAGE_SIZE, Protection};

pub const WORDS: usize = PAGE_SIZE / 8;

pub fn memory(pages: usize, clear_pages: usize, threads: usize) -> EncryptedMemory {
    protected((pages, clear_pages, threads), |_| {})
}

/// The same, with changes to its protection.
pub fn protected(
    sizes: (usize, usize, usize),
    change: impl FnOnce(&mut Protection),
) -> EncryptedMemory {
    EncryptedMemory::new(config(sizes, change)).unwrap()
}

pub fn config(
    (pages, clear_pages, threads): (usize, usize, usize),
    change: impl FnOnce(&mut Protection),
) -> Config {
    let mut config = Config::new(pages * PAGE_SIZE);
    (config.clear_pages, config.threads) = (clear_pages, threads);
    config.protection.paging = crate::PAGING;
    change(&mut config.protection);
    config
}

/// Locks, and returns the key.
pub fn lock(memory: &EncryptedMemory, state: &[u8]) -> Vec<u8> {
    let key = LockKey::generate().unwrap();
    let bytes = key.expose().to_vec();
    memory.lock(key, state).unwrap();
    bytes
}

/// The memory as a vCPU sees it.
pub fn words(memory: &EncryptedMemory) -> &[AtomicU64] {
    // SAFETY: the range is valid while `memory` lives, and atomics may be shared.
    unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.size() / 8) }
}

/// Runs the calling test again in a process of its own, with `CHILD` set to `role`.
pub fn rerun(role: &str) -> std::process::Output {
    let test = std::thread::current().name().unwrap().to_owned();
    std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .env("CHILD", role)
        .output()
        .unwrap()
}

pub fn fill(memory: &EncryptedMemory) {
    for (page, word) in words(memory).iter().step_by(WORDS).enumerate() {
        word.store(page as u64 + 1, Relaxed);
    }
}

pub fn assert_filled(memory: &EncryptedMemory) {
    for (page, word) in words(memory).iter().step_by(WORDS).enumerate() {
        assert_eq!(word.load(Relaxed), page as u64 + 1);
    }
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Waits until all other threads sleep, and so have done all that they are going to. Only a test that
/// [`is_alone`] can.
pub fn until_the_others_sleep() {
    let states = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let states =
            threads.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok());
        states.filter(|it| it.contains("State:\tR")).count()
    };
    // A listing takes time, in which one thread can hand its work to another.
    eventually(|| (0..3).all(|_| states() == 1));
}

/// Whether this is the process of its own that the calling test needs. If not, runs that.
pub fn is_alone() -> bool {
    let is_child = std::env::var_os("CHILD").is_some();
    if !is_child {
        let output = rerun("alone");
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{}: {stderr}", output.status);
    }
    is_child
}

/// The frames that a memory has from its start to its end.
pub const BOUNCE_FRAMES: usize = 24;
