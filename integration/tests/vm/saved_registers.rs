//! Searches RAM for what threads had in their vector registers. It takes the Intel lab, whose CPU
//! leaves zeroed registers out of a save, as real ones may.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use integration::{observe_in_lab, role};
use lab::{Cpu, Lab, request_image};
use memory_backend::host::{call_that_may_hang, overwrite_saved_registers, reach_every_thread};
use memory_backend::{Config, EncryptedMemory, scrubbed_deeply, scrubbed_to};
use nix::libc;

const CASES: [&str; 6] = ["only zeroed", "asked", "deep", "ended", "wiped", "hung"];

/// A case's secret is these two, exclusive-ored. It is made only in a register.
fn halves(case: &str) -> [[u8; 16]; 2] {
    let seed = CASES.iter().position(|it| *it == case).unwrap();
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    [(); 2].map(|()| [(); 16].map(|()| rng.u8(..)))
}

/// Sleeps with the secret in the upper half of a register, as if interrupted in the cipher.
fn interrupted(case: &str) {
    let (halves, time) = (halves(case), [0i64, 1_000_000]);
    // SAFETY: the lab's CPU has AVX2, the reads are of these arrays, and all else is clobbered.
    unsafe {
        std::arch::asm!(
            "vbroadcasti128 ymm8, [r8]",
            "vbroadcasti128 ymm9, [r8 + 16]",
            "vpxor ymm9, ymm9, ymm8",
            "syscall",
            "vzeroall",
            in("r8") halves.as_ptr(),
            in("rax") libc::SYS_nanosleep,
            in("rdi") time.as_ptr(),
            in("rsi") 0,
            clobber_abi("C"),
        );
    }
}

/// Returns when `work` is done. Its thread then sleeps until the result is dropped.
fn on_a_thread(work: fn()) -> Sender<()> {
    let ((done, is_done), (keep, is_kept)) = (channel(), channel());
    thread::spawn(move || {
        work();
        done.send(()).unwrap();
        is_kept.recv().unwrap_err();
    });
    is_done.recv().unwrap();
    keep
}

/// As on a dead disk, the call never returns, and no signal reaches the thread.
fn hang(is_about_to: &Sender<()>) {
    scrubbed_to::<4096, _>(|| interrupted("hung"));
    // SAFETY: the kernel reads the eight bytes of the set.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &u64::MAX, 0, 8) };
    is_about_to.send(()).unwrap();
    // SAFETY: it takes no arguments.
    unsafe { call_that_may_hang(libc::SYS_pause, [0; 4]) }.unwrap();
}

fn inside() {
    reach_every_thread();
    let (is_about_to_hang, will_hang) = channel();
    thread::spawn(move || hang(&is_about_to_hang));
    will_hang.recv().unwrap();
    let _threads = [
        on_a_thread(|| interrupted("only zeroed")),
        on_a_thread(|| scrubbed_to::<4096, _>(|| interrupted("asked"))),
        on_a_thread(|| scrubbed_deeply(|| interrupted("deep"))),
    ];
    let ended = thread::spawn(|| scrubbed_to::<4096, _>(|| interrupted("ended")));
    ended.join().unwrap();
    request_image("1: before").unwrap();
    overwrite_saved_registers().unwrap();
    request_image("2: after").unwrap();

    let memory = EncryptedMemory::new(Config::new(8 << 20)).unwrap();
    let _thread = on_a_thread(|| scrubbed_to::<4096, _>(|| interrupted("wiped")));
    memory.wipe().unwrap();
    request_image("3: wiped").unwrap();
}

#[test]
#[ignore = "test-full: Bochs"]
fn the_kernels_copy_outlives_zeroing_but_not_a_lock_a_wipe_a_hang_or_its_thread() {
    if role().is_some() {
        return inside();
    }
    let mut found = BTreeMap::new();
    let configure = |lab: &mut Lab| (lab.cpu, lab.memory_mib) = (Cpu::Intel, 512);
    observe_in_lab(configure, |label, ram, _| {
        let image = std::fs::read(ram).unwrap();
        let is_there = |case: &&str| {
            let [one, other] = halves(case).map(u128::from_le_bytes);
            let secret = aho_corasick::AhoCorasick::new([(one ^ other).to_le_bytes()]);
            secret.unwrap().is_match(&image)
        };
        let cases = Vec::from_iter(CASES.into_iter().filter(is_there));
        found.insert(label.to_owned(), cases);
    });
    let expected: [&[_]; 3] = [
        &["only zeroed", "asked"],
        &["only zeroed"],
        &["only zeroed"],
    ];
    assert_eq!(Vec::from_iter(found.values()), expected);
}
