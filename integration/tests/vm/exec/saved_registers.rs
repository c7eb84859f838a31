//! Searches RAM for what a program's pagers had in their vector registers.
//! It takes the Intel lab, whose CPU leaves zeroed registers out of a save, as real ones may.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use aho_corasick::AhoCorasick;
use control::Identity;
use integration::exec::compile;
use integration::{observe_in_lab, role, sh, threads_of};
use lab::{Cpu, Lab, request_image};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use super::hoard::Hoard;

const CASES: [&str; 6] = [
    "running",
    "running child",
    "locked",
    "locked child",
    "wiped",
    "wiped child",
];

/// A case's secret is the first two of these, exclusive-ored with the others. It is made only in a
/// register.
fn words(case: &str) -> [u64; 4] {
    let seed = CASES.iter().position(|it| *it == case).unwrap();
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    [(); 4].map(|()| rng.u64(..))
}

/// Has the pager of `process` run the `code` of `programs/registers.c`, and then go on as before.
fn interrupt_in_the_cipher(process: u32, code: u64, case: &str) {
    let mut threads = threads_of(process).into_iter();
    let pager = threads
        .find(|it| it.field("Name") == "cryptvmm-pager")
        .unwrap()
        .id;
    let stop = || waitpid(pager, Some(WaitPidFlag::__WALL)).unwrap();
    ptrace::seize(pager, Options::empty()).unwrap();
    let before = loop {
        ptrace::interrupt(pager).unwrap();
        stop();
        // In its wait for faults, it has nothing in its vector registers.
        let registers = ptrace::getregs(pager).unwrap();
        if registers.orig_rax.cast_signed() == nix::libc::SYS_pselect6 {
            break registers;
        }
        ptrace::cont(pager, None).unwrap();
        std::thread::yield_now();
    };
    let mut registers = before;
    (registers.rip, registers.orig_rax) = (code, u64::MAX);
    [registers.r12, registers.r13, registers.r14, registers.r15] = words(case);
    ptrace::setregs(pager, registers).unwrap();
    for _ in ["with the secret", "zeroed"] {
        ptrace::cont(pager, None).unwrap();
        assert_eq!(stop(), WaitStatus::Stopped(pager, Signal::SIGTRAP));
    }
    ptrace::setregs(pager, before).unwrap();
    ptrace::detach(pager, None).unwrap();
}

fn inside() {
    let recipient = fs::read_to_string("recipient").unwrap();
    // A pager that has used a key overwrites its registers at its next tick, which would hide whether
    // the lock does. This is the longest tick.
    let flags = ["--key-root=memory", "--lock-to", &recipient];
    let programs = ["running", "locked", "wiped"].map(|case| {
        sh(&format!("mkdir /run/{case}; cp registers /run/{case}"));
        (
            case,
            Hoard::start(&Path::new("/run").join(case), &flags, "exec ./registers"),
        )
    });
    std::thread::sleep(std::time::Duration::from_secs(3));
    for (case, program) in &programs {
        let code = program.said.text().lines().next().unwrap().parse().unwrap();
        let processes = program.status().processes;
        interrupt_in_the_cipher(processes[0].pid, code, case);
        interrupt_in_the_cipher(processes[1].pid, code, &format!("{case} child"));
    }
    request_image("1: before").unwrap();

    let [_, (_, locked), (_, wiped)] = &programs;
    locked.api.lock().unwrap();
    wiped.api.wipe().unwrap();
    request_image("2: after").unwrap();
    locked.api.wipe().unwrap();
}

#[test]
#[ignore = "test-full: Bochs"]
fn the_kernels_copy_of_each_pagers_registers_outlives_zeroing_but_not_a_lock_or_a_wipe() {
    if role().is_some() {
        return inside();
    }
    let (mut found, (_, recipient)) = (BTreeMap::new(), Identity::generate());
    let configure = |lab: &mut Lab| {
        (lab.cpu, lab.memory_mib) = (Cpu::Intel, 512);
        compile(&lab.folder, "registers", &[]);
        fs::write(lab.folder.join("recipient"), recipient).unwrap();
    };
    observe_in_lab(configure, |label, ram, _| {
        let image = fs::read(ram).unwrap();
        let is_there = |case: &&str| {
            let [a, b, c, d] = words(case);
            let secret = [a ^ c, b ^ d].map(u64::to_le_bytes).concat();
            AhoCorasick::new([secret]).unwrap().is_match(&image)
        };
        found.insert(
            label.to_owned(),
            Vec::from_iter(CASES.into_iter().filter(is_there)),
        );
    });
    assert_eq!(Vec::from_iter(found.values()), [&CASES[..], &CASES[..2]]);
}
