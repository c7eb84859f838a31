use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use memory_backend::{LockKey, Memory};
use tempfile::NamedTempFile;
use virtio_devices::Device;
use virtio_devices::block::Disk;

use crate::driver::{Driver, PAYLOAD, eventually};
use crate::random_bytes;

pub const HEADER: usize = 0x1_0000;
pub const STATUS_BYTE: usize = 0x1_0100;
pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const FLUSH: u32 = 4;

pub fn image(contents: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

pub fn attach(file: &NamedTempFile, read_only: bool) -> Driver {
    Driver::new(Device::block(Disk::open(file.path(), read_only).unwrap()))
}

/// Makes a request and returns its status.
pub fn request(driver: &mut Driver, kind: u32, sector: u64, data: &[(usize, usize)]) -> u8 {
    let header = [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat();
    driver.memory.write(HEADER, &header).unwrap();
    driver.memory.write(STATUS_BYTE, &[0xFF]).unwrap();
    let (out, into) = if kind == IN {
        (&[][..], data)
    } else {
        (data, &[][..])
    };
    driver.offer(
        0,
        &[&[(HEADER, 16)], out].concat(),
        &[into, &[(STATUS_BYTE, 1)]].concat(),
    );
    let written = driver.wait(0).unwrap();
    let status = driver.read(STATUS_BYTE, 1)[0];
    let expected: usize = into.iter().map(|(_, len)| len).sum();
    assert_eq!(written, 1 + if status == 0 { expected } else { 0 });
    status
}

#[test]
fn payloads_four_times_the_size_of_clear_never_enter_it() {
    const LEN: usize = 2 << 20;
    let (on_disk, in_ram) = (random_bytes(2 * LEN, 1), random_bytes(2 * LEN, 2));
    let file = image(&on_disk);
    let mut driver = attach(&file, false);
    driver.memory.write(PAYLOAD, &in_ram).unwrap();
    assert_eq!(driver.memory.stats().crypt, 2 * LEN / 4096);

    assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, LEN)]), 0);
    assert_eq!(
        request(&mut driver, OUT, LEN as u64 / 512, &[(PAYLOAD + LEN, LEN)]),
        0
    );
    assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);

    let expected = [&on_disk[..LEN], &in_ram[LEN..]].concat();
    assert!(driver.read(PAYLOAD, 2 * LEN) == expected);
    assert!(fs::read(&file).unwrap() == expected);
    driver.assert_no_payload_entered_clear();
}

#[test]
fn scattered_requests_match_a_model_and_keep_a_tail_that_is_no_sector() {
    const SECTORS: usize = 1001;
    let mut model = random_bytes(SECTORS * 512 + 77, 3);
    let file = image(&model);
    let mut driver = attach(&file, false);
    assert_eq!(driver.get(0x100), SECTORS as u32);
    let mut rng = fastrand::Rng::with_seed(4);
    for round in 0..200 {
        let count = rng.usize(1..300);
        let sector = if round % 10 == 0 {
            SECTORS - count
        } else {
            rng.usize(..=SECTORS - count)
        };
        let (len, cut) = (count * 512, rng.usize(..=count * 512));
        let parts = [
            (PAYLOAD + rng.usize(..4096), cut),
            (2 * PAYLOAD + rng.usize(..4096), len - cut),
        ];
        let kind = if rng.bool() { IN } else { OUT };
        driver
            .memory
            .write(parts[0].0, &random_bytes(cut, round))
            .unwrap();
        assert_eq!(request(&mut driver, kind, sector as u64, &parts), 0);
        let in_ram = parts.map(|(at, len)| driver.read(at, len)).concat();
        match kind {
            IN => assert!(in_ram == model[sector * 512..][..len]),
            _ => model[sector * 512..][..len].copy_from_slice(&in_ram),
        }
    }
    assert!(fs::read(&file).unwrap() == model);
}

#[test]
fn bad_requests_get_a_status_and_change_nothing() {
    let file = image(&[7; 4096]);
    let mut driver = attach(&file, false);
    for (sector, len) in [
        (8, 512),
        (7, 1024),
        (u64::MAX, 512),
        (1 << 55, 512),
        (0, 100),
    ] {
        assert_eq!(request(&mut driver, OUT, sector, &[(PAYLOAD, len)]), 1);
        assert_eq!(request(&mut driver, IN, sector, &[(PAYLOAD, len)]), 1);
    }
    assert_eq!(request(&mut driver, 99, 0, &[]), 2);
    assert_eq!(fs::read(&file).unwrap(), [7; 4096]);
}

#[test]
fn a_read_only_disk_says_so_and_refuses_writes() {
    let file = image(&[7; 4096]);
    let mut driver = attach(&file, true);
    driver.set(0x14, 0);
    assert_ne!(driver.get(0x10) & 1 << 5, 0);
    assert_eq!(request(&mut driver, OUT, 0, &[(PAYLOAD, 512)]), 1);
    assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 512)]), 0);
    assert_eq!(fs::read(&file).unwrap(), [7; 4096]);
}

fn refusal(path: &Path, read_only: bool) -> String {
    Disk::open(path, read_only).err().unwrap().to_string()
}

#[test]
fn a_disk_is_shared_only_if_nobody_writes() {
    let file = image(&[0; 512]);
    let writer = Disk::open(file.path(), false).unwrap();
    assert!(refusal(file.path(), false).contains("in use"));
    assert!(refusal(file.path(), true).contains("in use"));
    drop(writer);
    let _readers = [true, true].map(|read_only| Disk::open(file.path(), read_only).unwrap());
    assert!(refusal(file.path(), false).contains("in use"));
}

#[test]
fn what_is_no_raw_writable_disk_is_refused_with_the_way_out() {
    assert!(refusal(image(b"QFI\xfb\0\0\0\x03").path(), false).contains("qemu-img convert"));
    assert!(refusal(image(b"conectix").path(), false).contains("a vhd image"));
    assert!(refusal(Path::new("/"), true).contains("neither a file nor a block device"));
    let file = image(&[0; 512]);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o444)).unwrap();
    assert!(refusal(file.path(), false).contains("Add \",ro\""));
    assert!(Disk::open(file.path(), true).is_ok());
}

#[test]
fn locks_in_the_middle_of_requests_lose_nothing() {
    const LEN: usize = 1 << 20;
    let file = image(&vec![0; LEN]);
    let mut driver = attach(&file, false);
    let (memory, transport) = (driver.memory.clone(), driver.transport.clone());
    let mut cuts_a_request_short = |seed: u64| {
        let data = random_bytes(LEN, seed);
        memory.write(PAYLOAD, &data).unwrap();
        memory
            .write(HEADER, &[u64::from(OUT).to_le_bytes(), [0; 8]].concat())
            .unwrap();
        let start = memory.stats().bounced;
        driver.offer(0, &[(HEADER, 16), (PAYLOAD, LEN)], &[(STATUS_BYTE, 1)]);
        while memory.stats().bounced < start + seed * 8 && memory.stats().bounced < start + 256 {
            std::thread::yield_now();
        }

        let (mut frozen, mut state) = (transport.freeze(std::time::Instant::now()), Vec::new());
        frozen.take_state(&mut state).unwrap();
        let key = LockKey::generate().unwrap();
        let bytes = key.expose().to_vec();
        memory.lock(key, &state).unwrap();
        let is_cut_short = memory.stats().bounced < start + 256;
        frozen
            .put_state(&mut &memory.unlock(&bytes).unwrap()[..])
            .unwrap();
        drop(frozen);

        assert_eq!(
            (driver.wait(0), driver.read(STATUS_BYTE, 1)),
            (Some(1), vec![0])
        );
        assert!(fs::read(&file).unwrap() == data);
        is_cut_short
    };
    // On a busy machine the device may finish first, many times in a row.
    eventually(|| {
        let cut_short = (0..40).filter(|&seed| cuts_a_request_short(seed)).count();
        (cut_short > 0).then_some(())
    });
}

#[test]
fn a_device_whose_state_is_taken_has_none_left() {
    let file = image(&[0; 512]);
    let driver = attach(&file, false);
    let patience = std::time::Instant::now() + std::time::Duration::from_secs(120);
    let take = |frozen: &mut virtio_devices::Frozen<'_>| {
        let mut state = Vec::new();
        frozen.take_state(&mut state).unwrap();
        state
    };
    // The address of the used ring.
    let has_ring = |state: &[u8]| {
        state
            .chunks(8)
            .filter(|w| **w == 0x3000u64.to_le_bytes())
            .count()
    };
    let mut frozen = driver.transport.freeze(patience);
    assert_eq!(
        [take(&mut frozen), take(&mut frozen)].map(|s| has_ring(&s)),
        [2, 0]
    );
}
