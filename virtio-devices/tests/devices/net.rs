use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use memory_backend::Memory;
use virtio_devices::net::Tap;
use virtio_devices::{Bucket, Device, RateLimiter};

use crate::driver::{Driver, PAYLOAD, eventually, linger};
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
        linger();
        assert_eq!(count(&driver, "bytes_count"), before + 100);
        limiters[queue].set_bandwidth(Bucket::default());
        driver.wait(queue).unwrap();
        assert_eq!(count(&driver, "bytes_count"), before + 200);
    }
}
