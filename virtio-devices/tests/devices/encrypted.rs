//! Encrypted disks, and batches of requests on any disk.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use luks::{Layout, Xts};
use memory_backend::{Config, EncryptedMemory, LockKey, Memory, PAGE_SIZE, key_section};
use tempfile::NamedTempFile;
use virtio_devices::Device;
use virtio_devices::block::{Disk, Drive, DriveOptions, Encryption};

use crate::block::{HEADER, IN, OUT, STATUS_BYTE, image, request};
use crate::driver::{Driver, NEXT, PATIENCE, PAYLOAD, RAM, SIZE, WRITE, eventually, ring};
use crate::random_bytes;

const OFFSET: usize = 8192;
const LEN: usize = 1 << 20;

fn key() -> [u8; 64] {
    random_bytes(64, 64).try_into().unwrap()
}

pub fn key_page() -> usize {
    key_section(RAM, 0).start
}

pub fn memory_with_key() -> Arc<EncryptedMemory> {
    let mut config = Config::new(RAM);
    (config.clear_pages, config.key_sections) = (128, 1);
    let memory = EncryptedMemory::new(config).unwrap();
    memory.write(key_page() * PAGE_SIZE, &key()).unwrap();
    Arc::new(memory)
}

pub fn encryption(sector: usize, memory: &Arc<EncryptedMemory>) -> Encryption {
    let layout = Layout {
        offset: OFFSET as u64,
        len: None,
        sector,
        first_tweak: 24,
    };
    Encryption::new(layout, key_page(), memory.clone())
}

/// What the file must hold for the guest to see `plain`. A `sector` of 0 is no encryption.
fn stored(plain: &[u8], sector: usize) -> Vec<u8> {
    if sector == 0 {
        return plain.into();
    }
    let mut file = [&[7; OFFSET], plain].concat();
    Xts::new(&key(), sector).encrypt(&mut file[OFFSET..], 24);
    file
}

fn attach(file: &NamedTempFile, sector: usize) -> Driver {
    let (memory, disk) = (memory_with_key(), Disk::open(file.path(), false).unwrap());
    let disk = match sector {
        0 => disk,
        _ => disk.encrypted(encryption(sector, &memory)),
    };
    Driver::on(Device::block(disk), memory)
}

/// Offers up to five requests of a kind, a sector and a length, all at once. Returns their statuses.
pub fn together(driver: &mut Driver, requests: &[(u32, usize, usize)]) -> Vec<u8> {
    assert!(driver.transport.pause(Instant::now() + PATIENCE));
    for (index, &(kind, sector, len)) in requests.iter().enumerate() {
        let (header, first) = (HEADER + 16 * index, 3 * index as u16);
        let words = [kind as usize, sector].map(usize::to_le_bytes);
        driver.memory.write(header, &words.concat()).unwrap();
        let flags = if kind == IN { WRITE } else { 0 };
        for (number, at, len, flags) in [
            (first, header, 16, NEXT),
            (first + 1, place(index), len, NEXT | flags),
            (first + 2, STATUS_BYTE + index, 1, WRITE),
        ] {
            let words = [
                at,
                len | usize::from(flags) << 32 | usize::from(number + 1) << 48,
            ];
            let at = ring(0) + 16 * usize::from(number);
            (driver
                .memory
                .write(at, &words.map(usize::to_le_bytes).concat()))
            .unwrap();
        }
        let entry = ring(0) + PAGE_SIZE + 4 + 2 * usize::from(driver.offered[0] % SIZE);
        driver.word(entry).store(first, SeqCst);
        driver.offered[0] += 1;
    }
    (driver.word(ring(0) + PAGE_SIZE + 2)).store(driver.offered[0], SeqCst);
    driver.transport.resume();
    for _ in requests {
        eventually(|| driver.collect(0));
    }
    driver.read(STATUS_BYTE, requests.len())
}

pub fn place(index: usize) -> usize {
    PAYLOAD + index * (128 << 10) + 100
}

/// Each request of a round has a fifth of the disk to itself.
fn follow_a_model(sector: usize, file: &NamedTempFile, driver: &mut Driver, rounds: usize) {
    let (mut model, mut rng) = (
        random_bytes(LEN, 1),
        fastrand::Rng::with_seed(sector as u64),
    );
    let memory = driver.memory.clone();
    for round in 0..rounds {
        let mut requests = Vec::new();
        for index in 0..rng.usize(1..=5) {
            let unit = rng.choice([1, 8, 8]).unwrap();
            let most = rng.choice([8, 32, 160]).unwrap();
            let (first, len) = (
                400 * index + rng.usize(..200) / unit * unit,
                rng.usize(1..=most / unit) * unit * 512,
            );
            let data = random_bytes(len, (5 * round + index) as u64);
            eventually(|| memory.write(place(index), &data).ok());
            let (kind, is_past_the_end) = (rng.choice([IN, OUT]).unwrap(), rng.u8(..20) == 0);
            if kind == OUT && !is_past_the_end {
                model[first * 512..][..len].copy_from_slice(&data);
            }
            requests.push((kind, if is_past_the_end { LEN / 512 } else { first }, len));
        }
        let statuses = together(driver, &requests);
        for (index, (kind, first, len)) in requests.into_iter().enumerate() {
            assert_eq!(statuses[index], u8::from(first == LEN / 512));
            if kind == IN && statuses[index] == 0 {
                assert!(driver.read(place(index), len) == model[first * 512..][..len]);
            }
        }
    }
    assert!(fs::read(file).unwrap() == stored(&model, sector));
}

#[test]
fn batches_of_any_requests_match_a_model_on_plain_and_encrypted_disks() {
    for sector in [0, 512, 4096] {
        let file = image(&stored(&random_bytes(LEN, 1), sector));
        let mut driver = attach(&file, sector);
        assert_eq!(driver.get(0x100) as usize, LEN / 512);
        follow_a_model(sector, &file, &mut driver, 150);
        driver.assert_no_payload_entered_clear();
    }
}

#[test]
fn large_requests_pass_whole_whatever_their_ends() {
    for sector in [512, 4096] {
        let mut model = random_bytes(LEN, 1);
        let file = image(&stored(&model, sector));
        let mut driver = attach(&file, sector);
        for (first, sectors) in [(8, 136), (16, 512), (8, 1160), (3, 1161), (0, 2048)] {
            let (data, part) = (random_bytes(sectors * 512, 2), [(PAYLOAD, sectors * 512)]);
            driver.memory.write(PAYLOAD, &data).unwrap();
            assert_eq!(request(&mut driver, OUT, first as u64, &part), 0);
            model[first * 512..][..data.len()].copy_from_slice(&data);
            assert!(fs::read(&file).unwrap() == stored(&model, sector));

            driver.memory.write(PAYLOAD, &[0; LEN]).unwrap();
            assert_eq!(request(&mut driver, IN, first as u64, &part), 0);
            assert!(driver.read(PAYLOAD, data.len()) == data);
        }
        driver.assert_no_payload_entered_clear();
    }
}

#[test]
fn a_write_that_locks_cut_short_lands_whole() {
    let file = image(&stored(&[0; LEN], 512));
    let (mut driver, is_done) = (attach(&file, 512), AtomicBool::new(false));
    driver.memory.write(PAYLOAD, &[1; LEN]).unwrap();
    let header = [u64::from(OUT), 0].map(u64::to_le_bytes).concat();
    driver.memory.write(HEADER, &header).unwrap();
    let (transport, memory) = (driver.transport.clone(), driver.memory.clone());
    driver.offer(0, &[(HEADER, 16), (PAYLOAD, LEN)], &[(STATUS_BYTE, 1)]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..20).take_while(|_| !is_done.load(SeqCst)) {
                Driver::lock_and_unlock(&transport, &memory);
            }
        });
        eventually(|| driver.collect(0));
        is_done.store(true, SeqCst);
    });
    assert!(fs::read(&file).unwrap() == stored(&[1; LEN], 512));
}

#[test]
fn a_lock_wipes_a_stuck_buffer_unless_it_was_spared() {
    for is_spared in [true, false] {
        let memory = memory_with_key();
        let mut buffer = memory.buffer(PAGE_SIZE).unwrap();
        buffer.fill(1);
        if is_spared {
            buffer.spare_from_wipes().unwrap();
        }
        memory.lock(LockKey::generate().unwrap(), &[]).unwrap();
        assert!(buffer.iter().all(|&byte| byte == u8::from(is_spared)));
        assert!(buffer.spare_from_wipes().is_err());
        let at = key_page() * PAGE_SIZE;
        assert!(buffer.with_key::<64>(at, |_, _| unreachable!()).is_err());
    }
}

#[test]
fn a_sparse_disk_reads_as_zeros_until_written_and_its_key_goes_with_it() {
    let (file, memory) = (image(&[0; OFFSET + LEN]), memory_with_key());
    let disk = Disk::open(file.path(), false).unwrap();
    let drive = Drive::new(
        disk.encrypted(encryption(512, &memory)),
        DriveOptions::default(),
    );
    let mut driver = Driver::on(Device::drive(&drive), memory.clone());
    memory.write(PAYLOAD, &[5; 8192]).unwrap();
    assert_eq!(request(&mut driver, OUT, 3, &[(PAYLOAD, 1024)]), 0);
    assert_eq!(request(&mut driver, IN, 0, &[(PAYLOAD, 8192)]), 0);
    assert!(driver.read(PAYLOAD, 8192) == [&[0; 1536][..], &[5; 1024], &[0; 5632]].concat());
    assert!(!fs::read(&file).unwrap().windows(8).any(|it| it == [5; 8]));

    let plain = image(&[0; LEN]);
    let refusal = drive.swap(plain.path()).unwrap_err().to_string();
    assert!(refusal.contains("not encrypted"), "{refusal}");
    drive.swap(file.path()).unwrap();
    let stats = memory.stats();
    assert!(drive.is_encrypted() && (stats.kept_keys, stats.exposed_keys) == (1, 1));
    drop((driver, drive));
    eventually(|| (memory.stats().kept_keys == 0).then_some(()));
}

#[test]
fn a_snapshot_has_no_disks_key() {
    let (memory, file, key) = (
        memory_with_key(),
        tempfile::tempfile().unwrap(),
        LockKey::generate().unwrap(),
    );
    let bytes = key.expose().to_vec();
    memory.write(0, b"kept").unwrap();
    memory.save(&file, key, b"", b"").unwrap();
    let mut config = Config::new(RAM);
    let snapshot = memory_backend::Snapshot::open(file).unwrap();
    (config.restore, config.key_sections) = (Some(snapshot.unseal(&bytes).unwrap().0), 1);
    let (restored, mut start) = (EncryptedMemory::new(config).unwrap(), [1; 4]);
    for (offset, expected) in [(0, *b"kept"), (key_page() * PAGE_SIZE, [0; 4])] {
        restored.read(offset, &mut start).unwrap();
        assert_eq!(start, expected);
    }
}

#[test]
fn no_part_of_the_key_is_left_on_the_stack() {
    #[inline(never)]
    fn well_below_the_caller(work: &dyn Fn()) {
        let padding = [0u8; 16 << 10];
        work();
        std::hint::black_box(&padding);
    }
    #[inline(never)]
    fn cipher(key: &[u8; 64], bytes: &mut [u8]) {
        // With a feature that another crate turns on, `aes` wipes its last copy at a drop.
        let xts = std::mem::ManuallyDrop::new(Xts::new(key, 512));
        xts.encrypt(bytes, 0);
        xts.decrypt(bytes, 0);
    }
    let (memory, key) = (memory_with_key(), Box::new(key()));
    let is_left_by = |work: &(dyn Fn() + Sync)| {
        let search = || {
            let (own, mut stack) = (File::open("/proc/self/mem").unwrap(), vec![0; 512 << 10]);
            well_below_the_caller(work);
            let bottom = std::ptr::from_ref(&own).addr() - stack.len();
            own.read_exact_at(&mut stack, bottom as u64).unwrap();
            (stack.windows(16)).any(|window| key.chunks(16).any(|part| part == window))
        };
        std::thread::scope(|scope| scope.spawn(search).join().unwrap())
    };
    // The control comes last, since a later thread may be given the same stack.
    assert!(!is_left_by(&|| {
        let mut buffer = memory.buffer(16 * PAGE_SIZE).unwrap();
        buffer.with_key(key_page() * PAGE_SIZE, cipher).unwrap();
    }));
    assert!(is_left_by(&|| cipher(&key, &mut vec![0; PAGE_SIZE])));
}
