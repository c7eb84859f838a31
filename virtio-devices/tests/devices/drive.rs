//! What a drive adds to a disk: swapping, a serial, a cache type, limits and counters.

use std::fs;
use std::time::{Duration, Instant};

use memory_backend::Memory;
use tempfile::NamedTempFile;
use virtio_devices::block::{Cache, Disk, Drive, DriveOptions};
use virtio_devices::{Bucket, Device};

use crate::block::{FLUSH, HEADER, IN, OUT, STATUS_BYTE, image, request};
use crate::driver::{Driver, PAYLOAD, eventually};

const CAPACITY: u64 = 0x100;
const GENERATION: u64 = 0xFC;

fn attach(file: &NamedTempFile, options: &DriveOptions) -> (Drive, Driver) {
    let drive = Drive::new(Disk::open(file.path(), false).unwrap(), options.clone());
    let driver = Driver::new(Device::drive(&drive));
    (drive, driver)
}

#[test]
fn an_empty_drive_gets_a_disk_and_the_guest_is_told() {
    let (empty, full) = (image(&[]), image(&[7; 4096]));
    let (drive, mut driver) = attach(&empty, &DriveOptions::default());
    assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 512)]), 1);
    let generation = driver.get(GENERATION);
    assert!(driver.get(CAPACITY) == 0 && !driver.take_config_interrupt());

    drive.swap(full.path()).unwrap();
    assert!(driver.take_config_interrupt() && driver.get(GENERATION) != generation);
    assert_eq!(driver.get(CAPACITY), 8);
    assert_eq!(request(&mut driver, IN, 7, &[(PAYLOAD, 512)]), 0);
    assert_eq!(driver.read(PAYLOAD, 512), [7; 512]);
    assert!(Disk::open(empty.path(), false).is_ok() && Disk::open(full.path(), false).is_err());
}

#[test]
fn swapping_in_the_same_file_finds_its_new_size_and_keeps_its_lock() {
    let file = image(&[7; 512]);
    let (drive, mut driver) = attach(&file, &DriveOptions::default());
    file.as_file().set_len(8192).unwrap();
    assert_eq!(request(&mut driver, OUT, 0, &[(PAYLOAD, 512)]), 0);
    drive.swap(file.path()).unwrap();
    assert!(driver.take_config_interrupt());
    assert_eq!(driver.get(CAPACITY), 16);
    assert_eq!(request(&mut driver, OUT, 15, &[(PAYLOAD, 512)]), 0);
    assert!(Disk::open(file.path(), false).is_err());
}

#[test]
fn a_swap_that_is_refused_changes_nothing() {
    let (file, qcow2) = (image(&[7; 512]), image(b"QFI\xfb"));
    let (drive, mut driver) = attach(&file, &DriveOptions::default());
    for (path, cause) in [
        (qcow2.path(), "qcow2"),
        (&file.path().with_extension("missing"), "No such file"),
    ] {
        assert!(drive.swap(path).unwrap_err().to_string().contains(cause));
    }
    assert!(!driver.take_config_interrupt());
    assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 512)]), 0);
    assert_eq!(driver.read(PAYLOAD, 512), [7; 512]);
}

#[test]
fn the_serial_is_padded_or_cut_to_twenty_bytes() {
    for (serial, seen) in [
        ("root", b"root\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
        ("a-name-of-over-twenty-bytes", b"a-name-of-over-twent"),
    ] {
        let options = DriveOptions {
            serial: serial.into(),
            ..DriveOptions::default()
        };
        let (_, mut driver) = attach(&image(&[]), &options);
        driver.memory.write(HEADER, &[8]).unwrap();
        driver.memory.write(PAYLOAD, &[0xFF; 20]).unwrap();
        driver.offer(0, &[(HEADER, 16)], &[(PAYLOAD, 20), (STATUS_BYTE, 1)]);
        assert_eq!(driver.wait(0), Some(21));
        assert_eq!(driver.read(PAYLOAD, 20), seen);
    }
}

#[test]
fn only_a_writeback_cache_offers_flushes() {
    for (cache, offered) in [(Cache::Unsafe, 0), (Cache::Writeback, 1)] {
        let options = DriveOptions {
            cache,
            ..DriveOptions::default()
        };
        let file = image(&[7; 512]);
        let (_, mut driver) = attach(&file, &options);
        driver.set(0x14, 0);
        assert_eq!(driver.get(0x10) >> 9 & 1, offered);
        assert_eq!(request(&mut driver, OUT, 0, &[(PAYLOAD, 512)]), 0);
        assert_eq!(fs::read(&file).unwrap(), [0; 512]);
    }
}

#[test]
fn counters_add_up_the_requests() {
    let (_, mut driver) = attach(&image(&[7; 4096]), &DriveOptions::default());
    request(&mut driver, IN, 0, &[(PAYLOAD, 1024)]);
    request(&mut driver, IN, 0, &[(PAYLOAD, 512)]);
    request(&mut driver, OUT, 0, &[(PAYLOAD, 4096)]);
    request(&mut driver, FLUSH, 0, &[]);
    request(&mut driver, IN, 99, &[(PAYLOAD, 512)]);
    let expected = [
        ("read_bytes", 1536),
        ("read_count", 2),
        ("write_bytes", 4096),
        ("write_count", 1),
        ("flush_count", 1),
        ("execute_fails", 1),
        ("rate_limiter_throttled_events", 0),
    ];
    assert_eq!(driver.transport.counters().read(), expected);
}

#[test]
fn a_limit_holds_requests_back_until_it_is_lifted() {
    let options = DriveOptions::default();
    options.limiter.set_ops(Bucket {
        size: 2,
        one_time_burst: 1,
        refill_time: Duration::from_secs(100_000),
    });
    let (_, mut driver) = attach(&image(&[7; 512]), &options);
    for _ in 0..3 {
        assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 512)]), 0);
    }
    driver.offer(0, &[(HEADER, 16)], &[(PAYLOAD, 512), (STATUS_BYTE, 1)]);
    eventually(|| (driver.counter("rate_limiter_throttled_events") > 0).then_some(()));
    driver.settle();
    assert_eq!(driver.counter("read_count"), 3);
    options.limiter.set_ops(Bucket::default());
    assert_eq!(driver.wait(0), Some(513));
}

#[test]
fn requests_larger_than_the_bucket_pass_no_faster_than_its_rate() {
    let options = DriveOptions::default();
    let (_, mut driver) = attach(&image(&[7; 8192]), &options);
    let start = Instant::now();
    options.limiter.set_bandwidth(Bucket {
        size: 4096,
        one_time_burst: 0,
        refill_time: Duration::from_millis(20),
    });
    for _ in 0..6 {
        assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 8192)]), 0);
    }
    // Five of them have been paid for: one bucketful was there, and nine were earned.
    assert!(start.elapsed() >= 9 * Duration::from_millis(20));
}
