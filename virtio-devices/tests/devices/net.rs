use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::Memory;
use mmds::{Endpoint, Store, Version};
use virtio_devices::net::Tap;
use virtio_devices::{Bucket, Device, RateLimiter};

use crate::driver::{Driver, PAYLOAD, RAM, eventually, memory};
use crate::random_bytes;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const RECEIVED_HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

/// A device, and the other end of its wire.
fn attach() -> (Driver, UnixDatagram) {
    let (ours, wire) = UnixDatagram::pair().unwrap();
    wire.set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let tap = Tap::from_fd(ours.into()).unwrap();
    (Driver::new(Device::net(tap, [6, 1, 2, 3, 4, 5])), wire)
}

#[test]
fn frames_to_and_from_crypt_pages_never_enter_clear() {
    let (mut driver, wire) = attach();
    assert_eq!(driver.get(0x100).to_le_bytes(), [6, 1, 2, 3]);
    let mut model = random_bytes(2 << 20, 5);
    driver.memory.write(PAYLOAD, &model).unwrap();
    let mut rng = fastrand::Rng::with_seed(6);
    for round in 0..300 {
        let len = if round % 50 == 0 {
            65_535
        } else {
            rng.usize(14..1515)
        };
        let at = rng.usize(..model.len() - len - 12);
        let frame = random_bytes(len, round);
        // Every other frame has to wait for its buffer.
        if round % 2 == 0 {
            wire.send(&frame).unwrap();
        }
        driver.offer(
            RECEIVE,
            &[],
            &[(PAYLOAD + at, 5), (PAYLOAD + at + 5, len + 7)],
        );
        if round % 2 == 1 {
            wire.send(&frame).unwrap();
        }
        assert_eq!(driver.wait(RECEIVE), Some(12 + len));
        model[at..at + 12 + len].copy_from_slice(&[&RECEIVED_HEADER[..], &frame].concat());

        let at = rng.usize(..model.len() - len - 12);
        driver.offer(
            TRANSMIT,
            &[(PAYLOAD + at, 12), (PAYLOAD + at + 12, len)],
            &[],
        );
        assert_eq!(driver.wait(TRANSMIT), Some(0));
        let mut sent = vec![0; len + 1];
        assert_eq!(wire.recv(&mut sent).unwrap(), len);
        assert!(sent[..len] == model[at + 12..][..len]);
    }
    assert!(driver.read(PAYLOAD, model.len()) == model);
    driver.assert_no_payload_entered_clear();
}

#[test]
fn a_frame_of_an_impossible_size_is_dropped_whole() {
    let (mut driver, wire) = attach();
    wire.send(&[1; 101]).unwrap();
    wire.send(&[2; 100]).unwrap();
    driver.offer(RECEIVE, &[], &[(PAYLOAD, 112)]);
    assert_eq!(driver.wait(RECEIVE), Some(112));
    assert_eq!(driver.read(PAYLOAD + 12, 100), [2; 100]);

    for len in [3, 1 << 20, 72] {
        driver.offer(TRANSMIT, &[(PAYLOAD, len)], &[]);
        assert_eq!(driver.wait(TRANSMIT), Some(0));
    }
    assert_eq!(wire.recv(&mut [0; 200]).unwrap(), 60);
}

#[test]
fn each_direction_has_its_own_limit_which_delays_frames_and_drops_none() {
    let (ours, wire) = UnixDatagram::pair().unwrap();
    let (tap, limiters) = (
        Tap::from_fd(ours.into()).unwrap(),
        <[RateLimiter; 2]>::default(),
    );
    let [rx, tx] = limiters.clone();
    let mut driver = Driver::new(Device::limited_net(tap, [6; 6], rx, tx));
    let exchange = |driver: &mut Driver, queue| match queue {
        RECEIVE => {
            wire.send(&[1; 100]).unwrap();
            driver.offer(RECEIVE, &[], &[(PAYLOAD, 112)]);
        }
        _ => driver.offer(TRANSMIT, &[(PAYLOAD, 112)], &[]),
    };
    for (queue, name) in [(RECEIVE, "rx"), (TRANSMIT, "tx")] {
        let count = |driver: &Driver, what| driver.counter(&format!("{name}_{what}"));
        let before = count(&driver, "bytes_count");
        limiters[queue].set_bandwidth(Bucket {
            size: 100,
            one_time_burst: 0,
            refill_time: Duration::from_secs(100_000),
        });
        exchange(&mut driver, queue);
        driver.wait(queue).unwrap();
        exchange(&mut driver, queue);
        eventually(|| (count(&driver, "rate_limiter_throttled") > 0).then_some(()));
        exchange(&mut driver, 1 - queue);
        driver.wait(1 - queue).unwrap();
        driver.settle();
        assert_eq!(count(&driver, "bytes_count"), before + 100);
        limiters[queue].set_bandwidth(Bucket::default());
        driver.wait(queue).unwrap();
        assert_eq!(count(&driver, "bytes_count"), before + 200);
    }
}

const MMDS: [u8; 4] = [169, 254, 77, 7];

/// A TCP segment from port 1000 to port 80, by way of a gateway and with its checksum left to the
/// device.
fn segment(to: [u8; 4], (number, acknowledged): (u32, u32), flags: u8, data: &[u8]) -> Vec<u8> {
    let [high, low] = u16::try_from(40 + data.len()).unwrap().to_be_bytes();
    let mut ip = [
        &[0x45, 0, high, low, 0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 2][..],
        &to,
    ]
    .concat();
    let sum: u32 = ip
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    ip[10..12].copy_from_slice(&(0xFFFF - sum % 0xFFFF).to_be_bytes()[2..]);
    let ethernet = [2, 9, 9, 9, 9, 9, 6, 1, 2, 3, 4, 5, 8, 0];
    let numbers = [number, acknowledged].map(u32::to_be_bytes).concat();
    let rest = [0x50, flags, 0xFF, 0xFF, 0, 0, 0, 0];
    [&ethernet[..], &ip, &[3, 232, 0, 80], &numbers, &rest, data].concat()
}

#[test]
fn frames_for_mmds_are_answered_from_crypt_and_only_the_others_reach_the_host() {
    const SYN: u8 = 2;
    const ACK: u8 = 16;
    let ((ours, wire), memory) = (UnixDatagram::pair().unwrap(), memory());
    let store = Arc::new(Store::new(memory.clone(), RAM / 2..RAM, 100, 1).unwrap());
    store.put(br#"{"key": "secret"}"#).unwrap();
    let endpoint = Endpoint::new(store, 0, MMDS.into(), Version::V1);
    let tap = Tap::from_fd(ours.into()).unwrap().with_mmds(endpoint);
    let mut driver = Driver::on(Device::net(tap, [6, 1, 2, 3, 4, 5]), memory);
    let send = |driver: &mut Driver, frame: &[u8]| {
        driver.memory.write(PAYLOAD + 12, frame).unwrap();
        driver.offer(TRANSMIT, &[(PAYLOAD, 12 + frame.len())], &[]);
        assert_eq!(driver.wait(TRANSMIT), Some(0));
    };
    // Each answer has had to wait for its buffer.
    let receive = |driver: &mut Driver| {
        driver.offer(RECEIVE, &[], &[(2 * PAYLOAD, 2000)]);
        let len = driver.wait(RECEIVE).unwrap();
        driver.read(2 * PAYLOAD + 12, len - 12)
    };

    send(&mut driver, &segment(MMDS, (100, 0), SYN, b""));
    let answer = receive(&mut driver);
    assert_eq!(
        (&answer[..6], answer[47]),
        (&[6, 1, 2, 3, 4, 5][..], SYN | ACK)
    );
    let theirs = u32::from_be_bytes(answer[38..42].try_into().unwrap());
    let request = b"GET /key HTTP/1.1\r\n\r\n";
    send(
        &mut driver,
        &segment(MMDS, (101, theirs.wrapping_add(1)), ACK, request),
    );
    let mut frames = std::iter::repeat_with(|| receive(&mut driver));
    let reply = frames.find(|frame| frame.len() > 60).unwrap();
    assert!(reply[54..].starts_with(b"HTTP/1.1 200 OK") && reply.ends_with(b"\r\n\r\nsecret"));

    let other = segment([10, 0, 0, 1], (100, 0), SYN, b"");
    send(&mut driver, &other);
    let mut first = [0; 54];
    assert_eq!(
        (wire.recv(&mut first).unwrap(), &first[..]),
        (54, &other[..])
    );
    assert_eq!(driver.counter("tx_packets_count"), 1);
    driver.assert_no_payload_entered_clear();
}
