use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use memory_backend::{Memory, PAGE_SIZE, PlainMemory};
use virtio_devices::Device;
use virtio_devices::balloon::{Balloon, Discard, Options};

use crate::driver::{self, Driver, PAYLOAD, RAM, eventually};
use crate::random_bytes;

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const STATISTICS: usize = 2;
const REPORTS: usize = 3;
const TARGET: u64 = 0x100;
const ACTUAL: u64 = 0x104;
const POISON: u64 = 0x10C;
const LIST: usize = 0x1_0000;
const SECTION: usize = 512 << 10;
const ALL: Options = Options {
    target_pages: 5,
    deflate_on_oom: true,
    stats_interval: Duration::from_secs(100_000),
    free_page_reporting: true,
};

fn attach(options: Options) -> (Balloon, Driver) {
    let (balloon, memory) = (Balloon::new(options), driver::memory());
    let driver = Driver::on(Device::balloon(&balloon, memory.clone()), memory);
    (balloon, driver)
}

fn send_pages(driver: &mut Driver, queue: usize, pages: &[usize]) {
    let list: Vec<u8> = (pages.iter().flat_map(|&p| (p as u32).to_le_bytes())).collect();
    driver.memory.write(LIST, &list).unwrap();
    driver.offer(queue, &[(LIST, list.len())], &[]);
    assert_eq!(driver.wait(queue), Some(0));
}

fn send_statistics(driver: &mut Driver, entries: &[(u16, u64)]) {
    let entry =
        |&(tag, value): &(u16, u64)| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    let list: Vec<u8> = entries.iter().flat_map(entry).collect();
    driver.memory.write(LIST, &list).unwrap();
    driver.offer(STATISTICS, &[(LIST, list.len())], &[]);
}

#[test]
fn features_follow_the_options() {
    for (options, features) in [(Options::default(), 0), (ALL, 0b11_0110)] {
        let (_, driver) = attach(options);
        driver.set(0x14, 0);
        assert_eq!(driver.get(0x10) & 0xFF_FFFF, features);
    }
}

#[test]
fn the_host_writes_the_target_and_the_guest_the_size() {
    let (balloon, mut driver) = attach(ALL);
    assert_eq!(driver.get(TARGET), 5);
    balloon.set_target(300);
    assert!(driver.take_config_interrupt());
    driver.set(TARGET, 1);
    driver.set(ACTUAL, 256);
    assert_eq!((driver.get(TARGET), balloon.actual_pages()), (300, 256));

    let restored = Balloon::new(ALL);
    driver.migrate(Device::balloon(&restored, driver.memory.clone()));
    assert_eq!(restored.options().target_pages, 300);
    assert_eq!(restored.actual_pages(), 256);
    driver.set_up();
    assert_eq!((driver.get(TARGET), restored.actual_pages()), (300, 0));
}

#[test]
fn inflating_frees_exactly_the_pages_named() {
    let (_, mut driver) = attach(ALL);
    let mut model = random_bytes(4 * SECTION, 1);
    driver.memory.write(PAYLOAD, &model).unwrap();
    let mut pages: Vec<usize> = (0..model.len() / PAGE_SIZE).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut pages);
    let (named, kept) = pages.split_at(300);
    for page in named {
        model[page * PAGE_SIZE..][..PAGE_SIZE].fill(0);
    }
    // One is in Clear, and some numbers are not RAM.
    driver.word(PAYLOAD + named[0] * PAGE_SIZE).load(SeqCst);
    let numbers = |pages: &[usize]| Vec::from_iter(pages.iter().map(|p| p + PAYLOAD / PAGE_SIZE));
    let list = [numbers(named), vec![RAM / PAGE_SIZE, u32::MAX as usize]].concat();
    send_pages(&mut driver, INFLATE, &list);
    send_pages(&mut driver, DEFLATE, &numbers(kept));
    assert!(driver.read(PAYLOAD, model.len()) == model);
    assert!(driver.memory.stats().crypt <= kept.len() + 12);
}

#[test]
fn reported_memory_loses_its_ciphertext_and_its_keys() {
    let (_, mut driver) = attach(ALL);
    let data = random_bytes(8 * SECTION, 3);
    driver.offer(REPORTS, &[], &[(PAYLOAD, 0)]);
    assert_eq!(driver.wait(REPORTS), Some(0));
    driver.memory.write(PAYLOAD, &data).unwrap();
    let before = driver.memory.stats();
    // The second range ends a byte short, so one page keeps its section's key alive.
    let ranges = [(PAYLOAD, 3 * SECTION), (PAYLOAD + 4 * SECTION, SECTION - 1)];
    driver.offer(REPORTS, &[], &ranges);
    assert_eq!(driver.wait(REPORTS), Some(0));

    let (after, freed) = (driver.memory.stats(), 4 * SECTION - PAGE_SIZE);
    assert_eq!(before.crypt - after.crypt, freed / PAGE_SIZE);
    assert_eq!(before.warm_keys - after.warm_keys, 3);
    assert_eq!(driver.counter("free_page_report_freed"), freed as u64);
    let mut model = data;
    model[..3 * SECTION].fill(0);
    model[4 * SECTION..5 * SECTION - PAGE_SIZE].fill(0);
    assert!(driver.read(PAYLOAD, model.len()) == model);
}

#[test]
fn without_statistics_reports_come_on_the_third_queue() {
    let (_, mut driver) = attach(ALL);
    driver.set_up_queues(1 << 1, 3);
    driver.memory.write(PAYLOAD, &[1; PAGE_SIZE]).unwrap();
    driver.offer(2, &[], &[(PAYLOAD, PAGE_SIZE)]);
    assert_eq!(driver.wait(2), Some(0));
    assert_eq!(driver.read(PAYLOAD, 1), [0]);
}

#[test]
fn a_guest_that_poisons_free_pages_keeps_them() {
    let (_, mut driver) = attach(ALL);
    driver.set(POISON, 0xAAAA_AAAA);
    driver.memory.write(PAYLOAD, &[0xAA; PAGE_SIZE]).unwrap();
    driver.offer(REPORTS, &[], &[(PAYLOAD, PAGE_SIZE)]);
    assert_eq!(driver.wait(REPORTS), Some(0));
    assert_eq!(driver.read(PAYLOAD, 1), [0xAA]);
}

#[test]
fn statistics_are_asked_for_at_the_interval_and_outlive_a_restore() {
    let (balloon, mut driver) = attach(ALL);
    send_statistics(&mut driver, &[(4, 1000), (999, 1), (0, 7)]);
    let first = [("swap_in", 7), ("free_memory", 1000)];
    eventually(|| (balloon.statistics() == first).then_some(()));
    driver.settle();
    assert_eq!(driver.collect(STATISTICS), None);

    let balloon = Balloon::new(ALL);
    driver.migrate(Device::balloon(&balloon, driver.memory.clone()));
    eventually(|| (balloon.statistics() == first).then_some(()));
    (balloon.set_stats_interval(Duration::from_millis(5))).unwrap();
    assert_eq!(driver.wait(STATISTICS), Some(0));
    send_statistics(&mut driver, &[(4, 2000)]);
    assert_eq!(driver.wait(STATISTICS), Some(0));
    assert_eq!(balloon.statistics(), [("free_memory", 2000)]);

    assert!(balloon.set_stats_interval(Duration::ZERO).is_err());
    let without = Balloon::new(Options::default());
    assert!(without.set_stats_interval(ALL.stats_interval).is_err());
}

#[test]
fn reports_that_race_with_faults_and_locks_end_in_zeros() {
    let (_, mut driver) = attach(ALL);
    let reader = Driver::before_set_up(Device::entropy(Default::default()), driver.memory.clone());
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let pages = (PAYLOAD..PAYLOAD + 4 * SECTION).step_by(PAGE_SIZE).cycle();
            for at in pages.take_while(|_| !is_done.load(SeqCst)).take(200_000) {
                reader.word(at).load(SeqCst);
            }
        });
        for seed in 0..20 {
            (driver
                .memory
                .write(PAYLOAD, &random_bytes(4 * SECTION, seed)))
            .unwrap();
            driver.offer(REPORTS, &[], &[(PAYLOAD, 4 * SECTION)]);
            std::thread::sleep(Duration::from_micros(30 * seed));
            Driver::lock_and_unlock(&driver.transport, &driver.memory);
            assert_eq!(driver.wait(REPORTS), Some(0));
            assert!(driver.read(PAYLOAD, 4 * SECTION) == [0; 4 * SECTION]);
        }
        is_done.store(true, SeqCst);
    });
}

#[test]
fn plain_memory_can_be_discarded_too() {
    let memory = PlainMemory::new(3 * PAGE_SIZE).unwrap();
    memory.write(0, &[1; 3 * PAGE_SIZE]).unwrap();
    Discard::discard(&memory, 1..2).unwrap();
    assert!(Discard::discard(&memory, 2..4).is_err());
    let mut bytes = [9; 3 * PAGE_SIZE];
    memory.read(0, &mut bytes).unwrap();
    assert!(bytes[..] == [[1; PAGE_SIZE], [0; PAGE_SIZE], [1; PAGE_SIZE]].concat());
}
