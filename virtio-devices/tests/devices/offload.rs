use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memory_backend::{Memory, PAGE_SIZE};
use virtio_devices::Device;
use virtio_devices::net::Tap;

use crate::driver::{Driver, PAYLOAD, SIZE, WRITE, ring};
use crate::random_bytes;

const GUEST_CSUM: u64 = 1 << 1;
const GUEST_TSO4: u64 = 1 << 7;
const MERGE: u64 = 1 << 15;
/// Half a ring of these holds the longest frame, as with Linux.
const BUFFER: usize = 8200;
const AVAILABLE: usize = PAGE_SIZE;
const USED: usize = 2 * PAGE_SIZE;

fn attach() -> (Driver, UnixDatagram) {
    let (ours, wire) = UnixDatagram::pair().unwrap();
    let tap = Tap::with_headers(ours.into()).unwrap();
    (Driver::new(Device::net(tap, [6; 6])), wire)
}

/// Makes the receive buffers up to the `count`th available. Each has its place in the ring.
fn offer_up_to(driver: &Driver, count: u16) {
    for index in 0..usize::from(SIZE) {
        let (address, len) = ((PAYLOAD + index * BUFFER) as u64, BUFFER as u32);
        let descriptor = [
            &address.to_le_bytes()[..],
            &len.to_le_bytes(),
            &WRITE.to_le_bytes(),
        ];
        (driver
            .memory
            .write(ring(0) + 16 * index, &descriptor.concat()))
        .unwrap();
        (driver.word(ring(0) + AVAILABLE + 4 + 2 * index)).store(index as u16, SeqCst);
    }
    driver.word(ring(0) + AVAILABLE + 2).store(count, SeqCst);
    driver.set(0x50, 0);
}

/// Waits for the used index to leave `seen`, and returns the packet in all the buffers it passes.
fn next_packet(driver: &Driver, seen: &mut u16) -> Vec<u8> {
    let (index, start) = (driver.word(ring(0) + USED + 2), Instant::now());
    while index.load(SeqCst) == *seen {
        assert!(start.elapsed() < Duration::from_secs(120), "no packet");
        std::thread::yield_now();
    }
    let (mut packet, count) = (Vec::new(), index.load(SeqCst) - *seen);
    for _ in 0..count {
        let entry = ring(0) + USED + 4 + 8 * usize::from(*seen % SIZE);
        let [head, len] = [0, 4].map(|at| usize::from(driver.word(entry + at).load(SeqCst)));
        packet.extend(driver.read(PAYLOAD + head * BUFFER, len));
        *seen += 1;
    }
    assert_eq!(packet[10..12], count.to_le_bytes(), "num_buffers");
    packet
}

fn packet(flags: u8, segments: u8, len: usize) -> Vec<u8> {
    let mut packet = random_bytes(12 + len, len as u64);
    packet[..2].copy_from_slice(&[flags, segments]);
    packet
}

#[test]
fn a_long_frame_spans_merged_buffers_and_interrupts_only_when_asked() {
    let (driver, wire) = attach();
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(7), 0);
    let event = driver.word(ring(0) + AVAILABLE + 4 + 2 * usize::from(SIZE));
    let mut asked = 0;
    for round in 0..200 {
        let len = [65_549, BUFFER - 12, BUFFER - 11, rng.usize(14..65_549)][round % 4];
        let (sent, wish) = (packet(1, 1, len), seen + rng.u16(..12));
        event.store(wish, SeqCst);
        wire.send(&sent).unwrap();
        offer_up_to(&driver, seen + SIZE);
        let received = next_packet(&driver, &mut seen);
        assert!(received[..10] == sent[..10] && received[12..] == sent[12..]);
        asked += u64::from(wish < seen);
        // Once the worker is between turns.
        drop((driver.transport).freeze(Instant::now() + Duration::from_secs(60)));
        let interrupts = driver.transport.interrupt_event().read().unwrap_or(0);
        assert_eq!(interrupts, u64::from(wish < seen), "round {round}");
    }
    assert!((20..180).contains(&asked));
    driver.assert_no_payload_entered_clear();
}

#[test]
fn a_frame_waits_for_room_but_not_for_more_than_half_a_ring() {
    let (driver, wire) = attach();
    let sent = packet(1, 1, 7 * BUFFER);
    wire.send(&sent).unwrap();
    offer_up_to(&driver, 7);
    let wanted = driver.word(ring(0) + USED + 4 + 8 * usize::from(SIZE));
    let start = Instant::now();
    while wanted.load(SeqCst) != 7 {
        assert!(start.elapsed() < Duration::from_secs(120), "no request");
        std::thread::yield_now();
    }
    offer_up_to(&driver, SIZE / 2);
    assert!(next_packet(&driver, &mut 0)[12..] == sent[12..]);
}

#[test]
fn a_driver_gets_no_offload_that_it_refused() {
    for (refused, unwanted, flags_of_a_checked_frame) in [
        (GUEST_TSO4, packet(1, 1, 3000), 2),
        (GUEST_CSUM, packet(1, 0, 100), 0),
        (MERGE, packet(1, 1, BUFFER), 2),
        (0, packet(1, 3, 3000), 2),
    ] {
        let (mut driver, wire) = attach();
        driver.set_up_without(refused);
        wire.send(&unwanted).unwrap();
        wire.send(&packet(2, 0, 60)).unwrap();
        offer_up_to(&driver, SIZE);
        let received = next_packet(&driver, &mut 0);
        assert_eq!(
            (received.len(), received[0]),
            (72, flags_of_a_checked_frame)
        );
    }
}

#[test]
fn a_sent_frame_keeps_its_header() {
    let (mut driver, wire) = attach();
    let sent = packet(1, 1, 65_000);
    driver.memory.write(PAYLOAD, &sent).unwrap();
    driver.offer(1, &[(PAYLOAD, sent.len())], &[]);
    assert_eq!(driver.wait(1), Some(0));
    let mut received = vec![0; 70_000];
    let len = wire.recv(&mut received).unwrap();
    assert!(received[..len] == sent);
}
