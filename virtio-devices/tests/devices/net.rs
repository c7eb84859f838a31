use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use memory_backend::Memory;
use virtio_devices::Device;
use virtio_devices::net::Tap;

use crate::driver::{Driver, PAYLOAD};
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
