//! The network device on a stream, with the test in passt's place.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use memory_backend::Memory;
use virtio_devices::Device;
use virtio_devices::net::Tap;

use crate::driver::{Driver, PATIENCE, PAYLOAD, eventually};
use crate::random_bytes;

fn attach() -> (Driver, UnixStream) {
    let (ours, wire) = UnixStream::pair().unwrap();
    wire.set_read_timeout(Some(PATIENCE)).unwrap();
    let tap = Tap::from_stream(ours).unwrap();
    (Driver::new(Device::net(tap, [6; 6])), wire)
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

fn next_frame(mut wire: &UnixStream) -> Vec<u8> {
    let mut len = [0; 4];
    wire.read_exact(&mut len).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(len) as usize];
    wire.read_exact(&mut frame).unwrap();
    frame
}

fn offer(driver: &mut Driver, frame: &[u8]) {
    driver.memory.write(PAYLOAD + 12, frame).unwrap();
    driver.offer(1, &[(PAYLOAD, 12 + frame.len())], &[]);
}

#[test]
fn frames_arrive_whole_however_the_stream_is_cut() {
    let (mut driver, mut wire) = attach();
    let mut rng = fastrand::Rng::with_seed(1);
    for seed in 0..100 {
        let frame = random_bytes(rng.usize(14..1515), seed);
        // One that is too long for the buffer comes first.
        let bytes = [framed(&[9; 1515]), framed(&frame)].concat();
        driver.offer(0, &[], &[(PAYLOAD, 12 + 1514)]);
        for piece in bytes.chunks([61, 700, 1521, 4000][seed as usize % 4]) {
            wire.write_all(piece).unwrap();
        }
        assert_eq!(driver.wait(0), Some(12 + frame.len()));
        assert_eq!(
            driver.read(PAYLOAD, 12),
            [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]
        );
        assert!(driver.read(PAYLOAD + 12, frame.len()) == frame);
    }
    driver.assert_no_payload_entered_clear();
}

#[test]
fn frames_wait_for_a_stream_that_is_full() {
    let (mut driver, wire) = attach();
    let is_stuck = |seed: &u64| {
        offer(&mut driver, &[*seed as u8; 9000]);
        driver.settle();
        driver.collect(1).is_none()
    };
    let last = (0..250).find(is_stuck).expect("the socket fills up");
    (0..=last).for_each(|seed| assert!(next_frame(&wire) == [seed as u8; 9000]));
    eventually(|| driver.collect(1));
}

#[test]
fn frames_for_the_loopback_are_dropped() {
    let (mut driver, wire) = attach();
    let frame = |kind: [u8; 2], to: [u8; 4]| [&[6; 12][..], &kind, &[0x45; 16], &to].concat();
    for to in [[127, 0, 0, 1], [127, 9, 9, 9], [0, 0, 0, 0]] {
        let passed = [frame([8, 0], [126, 0, 0, 1]), frame([8, 6], to)];
        for frame in [&frame([8, 0], to), &passed[0], &passed[1]] {
            offer(&mut driver, frame);
            assert_eq!(driver.wait(1), Some(0));
        }
        assert_eq!([next_frame(&wire), next_frame(&wire)], passed);
    }
}
