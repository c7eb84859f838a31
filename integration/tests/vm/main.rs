//! The `cryptvmm` binary, from the outside. Every vCPU runs in the lab. A test that `make test`
//! leaves out is ignored, with the name of the target that adds it as the reason.

mod a_main_job;
mod audit;
mod bad_input;
mod boot;
mod console;
mod containers;
mod cpu_root;
mod debian;
mod devices;
mod disks;
mod encrypted_disks;
mod examples;
mod exec;
mod exit;
mod fail_closed;
mod firecracker;
mod go_sdk;
mod host;
mod install;
mod integrity;
mod intel;
mod jail;
mod key_files;
mod keys;
mod lab_command;
mod launchers;
mod left_behind;
mod life;
mod lock;
mod manual;
mod metadata;
mod old_kernel;
mod openapi;
mod plain_disks;
mod public;
mod restored_disks;
mod root;
mod sandbox;
mod saved_registers;
mod self_test;
mod shape;
mod signer;
mod sizing;
mod snapshots;
mod spill;
mod stored;
mod unprivileged;
mod upkeep;

use std::alloc::System;
use std::process::Command;

use zeroizing_alloc::ZeroAlloc;

/// As in the binary, for the VMs that tests build from the library.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

/// Runs `command`, which must fail with `status` and a message that has all of `words`.
#[track_caller]
fn assert_refused(command: &mut Command, status: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{command:?}: {message}"
    );
    assert!(output.stdout.is_empty());
}

/// One of a process's mappings, from `smaps`.
struct Mapping {
    start: u64,
    pages: usize,
    resident_pages: usize,
    flags: String,
}

fn mappings(guest: &integration::Guest) -> Vec<Mapping> {
    parse_mappings(&std::fs::read_to_string(guest.proc("smaps")).unwrap())
}

fn parse_mappings(smaps: &str) -> Vec<Mapping> {
    let (mut all, mut start, mut pages, mut resident_pages) = (Vec::new(), 0, 0, 0);
    for line in smaps.lines() {
        let (key, value) = line.split_once(' ').unwrap();
        let in_pages = || {
            value
                .trim_end_matches("kB")
                .trim()
                .parse::<usize>()
                .unwrap()
                / 4
        };
        match key {
            "Size:" => pages = in_pages(),
            "Rss:" => resident_pages = in_pages(),
            "VmFlags:" => all.push(Mapping {
                start,
                pages,
                resident_pages,
                flags: value.into(),
            }),
            _ if key.ends_with(':') => {}
            _ => start = u64::from_str_radix(key.split('-').next().unwrap(), 16).unwrap(),
        }
    }
    all
}
