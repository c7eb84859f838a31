//! Damage ends the process with a message, and no wrong byte is ever read.

use std::sync::atomic::Ordering::Relaxed;

use memory_backend::{EncryptedMemory, Memory, PAGE_SIZE};

use crate::{WORDS, memory, rerun, words};

/// Seals pages 5 and 9, applies `damage`, and reads page 5 by each of the `routes`.
fn assert_stops(damage: fn(&EncryptedMemory), routes: &[&str], message: &str) {
    if let Ok(role) = std::env::var("CHILD") {
        let memory = memory(64, 128, 1);
        memory.write(5 * PAGE_SIZE, &[1; PAGE_SIZE]).unwrap();
        memory.write(9 * PAGE_SIZE, &[2; PAGE_SIZE]).unwrap();
        if role != "control" {
            damage(&memory);
        }
        match role.as_str() {
            "device read" => memory.read(5 * PAGE_SIZE, &mut [0]).unwrap(),
            "device write" => memory.write(5 * PAGE_SIZE, &[3]).unwrap(),
            _ => drop(words(&memory)[5 * WORDS].load(Relaxed)),
        }
        return println!("went on");
    }
    let went_on = |stdout: &[u8]| String::from_utf8_lossy(stdout).contains("went on");
    assert!(went_on(&rerun("control").stdout));
    for route in routes {
        let output = rerun(route);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{route}: {stderr}");
        assert!(stderr.contains(message), "{route}: {stderr}");
        assert!(!went_on(&output.stdout), "{route}");
    }
}

const ALL_ROUTES: &[&str] = &["fault", "device read", "device write"];
const BAD_TAG: &str = "error: page 0x5 failed authentication";

#[test]
fn a_flipped_bit() {
    let flip = |memory: &EncryptedMemory| {
        let mut ciphertext = memory.hook_ciphertext(5);
        ciphertext[4095] ^= 0x10;
        memory.hook_set_ciphertext(5, &ciphertext);
    };
    assert_stops(flip, ALL_ROUTES, BAD_TAG);
}

#[test]
fn swapped_pages() {
    let swap = |memory: &EncryptedMemory| {
        let (five, nine) = (memory.hook_ciphertext(5), memory.hook_ciphertext(9));
        memory.hook_set_ciphertext(5, &nine);
        memory.hook_set_ciphertext(9, &five);
    };
    assert_stops(swap, ALL_ROUTES, BAD_TAG);
}

#[test]
fn a_replayed_old_page() {
    let replay = |memory: &EncryptedMemory| {
        let old = memory.hook_ciphertext(5);
        memory.write(5 * PAGE_SIZE, &[4]).unwrap();
        memory.hook_set_ciphertext(5, &old);
    };
    assert_stops(replay, ALL_ROUTES, BAD_TAG);
}

#[test]
fn a_panic_in_the_pager() {
    let panic = EncryptedMemory::hook_panic_on_fault;
    assert_stops(panic, &["fault"], "error: the pager panicked");
}
