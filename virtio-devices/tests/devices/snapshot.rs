//! Pausing, saving and restoring, which all devices share.

use std::time::Instant;

use memory_backend::Memory;
use virtio_devices::block::Disk;
use virtio_devices::{Device, RateLimiter};

use crate::block::{HEADER, IN, STATUS_BYTE, attach, image, request};
use crate::driver::{Driver, PATIENCE, PAYLOAD, eventually};
use crate::random_bytes;

fn entropy() -> Device {
    Device::entropy(RateLimiter::default())
}

#[test]
fn a_pause_leaves_each_request_done_or_not_begun() {
    const LEN: usize = 1 << 20;
    let data = random_bytes(LEN, 1);
    let mut driver = attach(&image(&data), true);
    for round in 0..20 {
        driver.memory.write(PAYLOAD, &vec![0; LEN]).unwrap();
        let start = driver.memory.stats().bounced;
        if round % 2 == 0 {
            assert!(driver.transport.pause(Instant::now() + PATIENCE));
        }
        driver.offer(0, &[(HEADER, 16)], &[(PAYLOAD, LEN), (STATUS_BYTE, 1)]);
        if round % 2 == 0 {
            driver.settle();
            assert!(driver.read(PAYLOAD, LEN) == vec![0; LEN]);
        } else {
            eventually(|| (driver.memory.stats().bounced > start + 32).then_some(()));
            assert!(driver.transport.pause(Instant::now() + PATIENCE));
            assert_eq!(driver.counter("read_count"), round + 1);
        }
        Driver::lock_and_unlock(&driver.transport, &driver.memory);
        driver.transport.resume();
        assert_eq!(driver.wait(0), Some(LEN + 1));
        assert!(driver.read(PAYLOAD, LEN) == data);
    }
}

#[test]
fn a_restored_device_serves_what_was_waiting_and_repeats_a_pending_interrupt() {
    let mut driver = Driver::new(entropy());
    driver.save();
    driver.offer(0, &[], &[(PAYLOAD, 8)]);
    driver.migrate(entropy());
    eventually(|| driver.collect(0));
    driver.migrate(entropy());
    assert_eq!(driver.wait(0), Some(8));
    driver.offer(0, &[], &[(PAYLOAD, 16)]);
    assert_eq!(driver.wait(0), Some(16));
}

#[test]
fn saving_changes_nothing() {
    let mut driver = Driver::new(entropy());
    assert_eq!(driver.save(), driver.save());
    driver.transport.resume();
    driver.offer(0, &[], &[(PAYLOAD, 8)]);
    assert_eq!(driver.wait(0), Some(8));
}

#[test]
fn a_guest_restored_onto_a_disk_of_another_size_is_told() {
    let disk = |len| Device::block(Disk::open(image(&vec![7; len]).path(), true).unwrap());
    let mut driver = Driver::new(disk(512));
    driver.migrate(disk(512));
    assert!(!driver.take_config_interrupt());
    driver.migrate(disk(1024));
    assert!(driver.take_config_interrupt());
    assert_eq!(request(&mut driver, IN, 1, &[(PAYLOAD, 512)]), 0);
}

#[test]
fn state_that_is_cut_or_from_another_device_is_refused() {
    let file = image(&[7; 512]);
    let disk = |read_only| Device::block(Disk::open(image(&[]).path(), read_only).unwrap());
    let driver = attach(&file, true);
    let state = driver.save();
    let refusal = |device, mut state: &[u8]| {
        let new = Driver::before_set_up(device, driver.memory.clone());
        new.transport.restore(&mut state).unwrap_err().to_string()
    };
    assert!(refusal(entropy(), &state).contains("another kind"));
    assert!(refusal(disk(false), &state).contains("a feature"));
    for len in (0..state.len()).step_by(7) {
        refusal(disk(true), &state[..len]);
    }
}
