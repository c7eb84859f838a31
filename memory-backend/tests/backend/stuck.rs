//! What comes back after a lock or a wipe has stopped waiting for it.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::thread;

use lab::Swtpm;
use memory_backend::{AccessError, ActionError, EncryptedMemory, KeyRoot, Memory, PAGE_SIZE};

use crate::{eventually, fill, lock, memory, protected, words};

/// Stands between a memory and its TPM.
#[derive(Default)]
struct Relay {
    must_hold: AtomicBool,
    is_holding: AtomicBool,
}

/// Calls `test` with a memory whose page 0 is under a cold key, which the TPM is slow to give.
fn with_a_slow_tpm(test: fn(&EncryptedMemory, &Relay)) {
    let (tpm, folder) = (Swtpm::start().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("tpm");
    let socket = UnixListener::bind(&path).unwrap();
    let mut link = UnixStream::connect(tpm.socket()).unwrap();
    let relay = Arc::new(Relay::default());
    let shared = Arc::clone(&relay);
    thread::spawn(move || {
        let (mut client, mut command) = (socket.accept().unwrap().0, [0; 512]);
        let (mut replies, mut back) = (link.try_clone().unwrap(), client.try_clone().unwrap());
        thread::spawn(move || std::io::copy(&mut replies, &mut back));
        while let Ok(len @ 1..) = client.read(&mut command) {
            let must_hold = || shared.must_hold.load(SeqCst);
            shared.is_holding.store(must_hold(), SeqCst);
            eventually(|| !must_hold());
            link.write_all(&command[..len]).unwrap();
        }
    });
    let memory = protected((256, 128, 1), |protection| {
        protection.key_root = KeyRoot::Tpm(path);
        protection.warm_keys = 1.try_into().ok();
    });
    memory.write(0, &[7]).unwrap();
    memory.write(128 * PAGE_SIZE, &[7]).unwrap();
    assert!(has_keys(&memory), "the control");
    relay.must_hold.store(true, SeqCst);
    test(&memory, &relay);
}

fn has_keys(memory: &EncryptedMemory) -> bool {
    memory.hook_vault().iter().any(|&byte| byte != 0)
}

#[test]
fn a_device_that_outlasts_a_wipe_leaves_no_key() {
    with_a_slow_tpm(|memory, relay| {
        thread::scope(|scope| {
            let device = scope.spawn(|| memory.read(0, &mut [0]));
            eventually(|| relay.is_holding.load(SeqCst));
            assert_eq!(memory.wipe(), Err(ActionError::Stuck));
            assert!(!has_keys(memory));
            relay.must_hold.store(false, SeqCst);
            assert_eq!(device.join().unwrap(), Err(AccessError::Wiped));
        });
        assert!(!has_keys(memory));
        assert_eq!((memory.stats().warm_keys, memory.stats().exposed), (0, 0));
    });
}

#[test]
fn a_wipe_says_that_it_missed_a_pager_which_then_ends_its_work_with_no_page() {
    with_a_slow_tpm(|memory, relay| {
        thread::scope(|scope| {
            let vcpu = scope.spawn(|| words(memory)[0].load(Relaxed));
            eventually(|| relay.is_holding.load(SeqCst));
            let outcome = memory.wipe();
            relay.must_hold.store(false, SeqCst);
            eventually(|| memory.wipe().is_ok());
            let (frames, has_read) = (memory.hook_mapped_pages(), vcpu.is_finished());
            memory.abandon().unwrap();
            assert_eq!(outcome, Err(ActionError::Stuck));
            assert!(frames.is_empty() && !has_read && !has_keys(memory));
        });
    });
}

#[test]
fn what_is_put_into_a_recalled_buffer_is_wiped_again_and_counted_until_it_is_back() {
    let memory = memory(16, 128, 1);
    let mut buffer = memory.buffer(8).unwrap();
    let key = lock(&memory, &[]);
    buffer.fill(9);
    assert_eq!(buffer.check(), Err(AccessError::Locked));
    assert_eq!(*buffer, [0; 8]);
    buffer.fill(9);
    eventually(|| *std::hint::black_box(&*buffer) == [0; 8]);
    assert_eq!(memory.stats().resident, 2);
    drop(buffer);
    assert_eq!(memory.stats().resident, 0);
    memory.unlock(&key).unwrap();
}

#[test]
fn a_locked_memory_lends_no_buffer_and_so_takes_in_no_packet() {
    let memory = memory(16, 128, 1);
    let (source, mut sink) = std::io::pipe().unwrap();
    let source = std::os::fd::OwnedFd::from(source).into();
    sink.write_all(b"a packet").unwrap();
    let key = lock(&memory, &[]);
    assert_eq!(memory.buffer(8).err(), Some(AccessError::Locked));
    let refused = memory.receive(&source, 0..8).err();
    assert_eq!(refused, Some(AccessError::Locked));
    memory.unlock(&key).unwrap();
    let packet = memory.receive(&source, 0..8).unwrap().unwrap();
    assert_eq!(&*packet, b"a packet");
}

#[test]
fn no_reading_says_locked_while_a_page_is_resident() {
    let memory = memory(256, 512, 1);
    fill(&memory);
    thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for _ in 0..20 {
                let key = lock(&memory, &[]);
                assert!(memory.stats().is_locked);
                memory.unlock(&key).unwrap();
                assert!(!memory.stats().is_locked);
            }
        });
        while !operator.is_finished() {
            let stats = memory.stats();
            assert!(!stats.is_locked || stats.resident == 0, "{stats:?}");
        }
    });
}
