//! A hostile driver: any descriptors, any RAM and any register writes, against a device that has
//! been set up properly. The device may stop, but nothing may panic or hang, and the disk's size
//! and a read-only disk's contents never change.
#![no_main]

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Instant;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use memory_backend::{Memory, PlainMemory};
use virtio_devices::block::Disk;
use virtio_devices::net::Tap;
use virtio_devices::{Device, GuestRam, MAX_STATE_BYTES, MmioTransport, Region};

const RAM: usize = 128 << 10;
const DISK: [u8; 5000] = [7; 5000];
const QUEUE_SIZE: u32 = 8;
/// Each queue has its descriptors, its available ring and its used ring this far apart.
const PART: usize = 256;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Unstructured::new(input);
    let file = tempfile::NamedTempFile::new().expect("a file");
    std::fs::write(&file, DISK).expect("a write");
    let (tap, wire) = UnixDatagram::pair().expect("sockets");
    wire.set_nonblocking(true).expect("a flag");
    let kind = input.int_in_range(0..=2).unwrap_or(0);
    let device = match kind {
        0 => Device::net(Tap::from_fd(tap.into()).expect("a tap"), [2; 6]),
        _ => Device::block(Disk::open(file.path(), kind == 2).expect("a disk")),
    };
    // It ends when the input does.
    let _ = drive(device, &wire, &mut input);
    let disk = std::fs::read(&file).expect("a read");
    assert!(disk.len() == DISK.len() && (kind == 1 || disk == DISK));
});

fn drive(device: Device, wire: &UnixDatagram, input: &mut Unstructured<'_>) -> Result<()> {
    let memory = Arc::new(PlainMemory::new(RAM).expect("memory"));
    let len = RAM / 2;
    let regions = [(0, 0), (1 << 32, len)].map(|(address, offset)| Region {
        address,
        offset,
        len,
    });
    let ram = Arc::new(GuestRam::new(memory.clone(), &regions));
    let (transport, mut worker) = MmioTransport::new(device, ram).expect("a transport");
    set_up(&transport, input.arbitrary()?);

    while !input.is_empty() {
        let rings = 3 * PART * input.int_in_range(0..=1)?;
        let poke = |offset, bytes: &[u8]| drop(memory.write(offset, bytes));
        match input.int_in_range(0..=7)? {
            0 | 1 => {
                let (address, len): (u64, u32) = match input.arbitrary()? {
                    true => input.arbitrary()?,
                    false => (
                        input.arbitrary::<u16>()?.into(),
                        16 << input.int_in_range(0..=9)?,
                    ),
                };
                let links = [input.int_in_range(0..=7)?, 0, input.int_in_range(0..=8)?, 0];
                let descriptor = [&address.to_le_bytes()[..], &len.to_le_bytes(), &links].concat();
                poke(rings + 16 * input.int_in_range(0..=7)?, &descriptor);
            }
            2 => poke(rings + PART + 2, &[input.arbitrary()?]),
            3 => poke(
                input.arbitrary::<u16>()?.into(),
                &input.arbitrary::<[u8; 4]>()?,
            ),
            4 => drop(wire.send(&vec![1; input.arbitrary::<u16>()?.into()])),
            5 => {
                let offset = input.int_in_range(0..=0x110)?;
                transport.write(offset, &input.arbitrary::<[u8; 4]>()?);
                transport.read(offset, &mut [0; 8][..input.int_in_range(0..=8)?]);
            }
            6 => {
                let (mut frozen, mut state) =
                    (transport.freeze(Instant::now()), [0; MAX_STATE_BYTES]);
                frozen
                    .take_state(&mut &mut state[..])
                    .expect("any state fits");
                frozen
                    .put_state(&mut &state[..])
                    .expect("any state goes back");
            }
            _ => worker.step(),
        }
    }
    worker.step();
    Ok(())
}

fn set_up(transport: &MmioTransport, features: u32) {
    let set = |register, value: u32| transport.write(register, &value.to_le_bytes());
    let mut offered = [0; 4];
    transport.read(0x10, &mut offered);
    let accepted = features & u32::from_le_bytes(offered);
    for (register, value) in [(0x20, accepted), (0x24, 1), (0x20, 1), (0x70, 11)] {
        set(register, value);
    }
    let mut places = (0..).step_by(PART);
    for queue in 0..2 {
        set(0x30, queue);
        set(0x38, QUEUE_SIZE);
        ([0x80, 0x90, 0xA0].into_iter().zip(&mut places))
            .for_each(|(register, at)| set(register, at));
        set(0x44, 1);
    }
    set(0x70, 15);
}
