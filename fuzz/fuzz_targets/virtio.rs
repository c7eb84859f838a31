//! A hostile driver: any descriptors, any RAM and any register writes, against a device that has
//! been set up properly. The device may stop, but nothing may panic or hang, and the disk's size
//! and a read-only disk's contents never change.
#![no_main]

use std::io::Write;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use memory_backend::{Memory, PlainMemory};
use virtio_devices::balloon::{self, Balloon};
use virtio_devices::block::Disk;
use virtio_devices::net::Tap;
use virtio_devices::share::{Export, Share};
use virtio_devices::{Device, GuestRam, MAX_STATE_BYTES, MmioTransport, RateLimiter, Region};

const RAM: usize = 128 << 10;
const DISK: [u8; 5000] = [7; 5000];
const QUEUE_SIZE: u32 = 8;
/// Each queue has its descriptors, its available ring and its used ring this far apart.
const PART: usize = 256;
const CID: u32 = 3;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Unstructured::new(input);
    let file = tempfile::NamedTempFile::new().expect("a file");
    std::fs::write(&file, DISK).expect("a write");
    let (tap, wire) = UnixDatagram::pair().expect("sockets");
    wire.set_nonblocking(true).expect("a flag");
    let folder = tempfile::tempdir().expect("a folder");
    let (path, mut streams) = (folder.path().join("v"), Vec::new());
    let _port_0 = UnixListener::bind(folder.path().join("v_0")).expect("a socket");
    let memory = Arc::new(PlainMemory::new(RAM).expect("memory"));
    let balloon = Balloon::new(balloon::Options {
        stats_interval: Duration::from_nanos(1),
        free_page_reporting: true,
        ..Default::default()
    });
    let kind = input.int_in_range(0..=6).unwrap_or(0);
    let device = match kind {
        0 => Device::net(Tap::from_fd(tap.into()).expect("a tap"), [2; 6]),
        1 | 2 => Device::block(Disk::open(file.path(), kind == 2).expect("a disk")),
        3 => Device::entropy(RateLimiter::default()),
        4 => Device::balloon(&balloon, memory.clone()),
        6 => {
            let (name, path, read_only) = (None, folder.path().into(), true);
            Device::share(
                &Share::open(
                    "tag",
                    &[Export {
                        name,
                        path,
                        read_only,
                    }],
                )
                .expect("a share"),
            )
        }
        _ => Device::vsock(UnixListener::bind(&path).expect("a socket"), &path, CID)
            .expect("a device"),
    };
    // Something happens on the host's side.
    let mut host = |number: u16| match kind {
        4 => balloon.set_target(number.into()),
        5 if number > 0x8000 => streams.clear(),
        5 if streams.len() < 8 => {
            let mut stream = UnixStream::connect(&path).expect("a connection");
            let greeting = format!("CONNECT {}\n{number:0999}", number % 2);
            stream.write_all(greeting.as_bytes()).expect("a write");
            streams.push(stream);
        }
        _ => drop(wire.send(&vec![1; number.into()])),
    };
    // It ends when the input does.
    let _ = drive(device, memory, &mut host, &mut input);
    let disk = std::fs::read(&file).expect("a read");
    assert!(disk.len() == DISK.len() && (kind == 1 || disk == DISK));
});

fn drive(
    device: Device,
    memory: Arc<PlainMemory>,
    host: &mut dyn FnMut(u16),
    input: &mut Unstructured<'_>,
) -> Result<()> {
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
        let rings = 3 * PART * input.int_in_range(0..=3)?;
        let poke = |offset, bytes: &[u8]| drop(memory.write(offset, bytes));
        match input.int_in_range(0..=9)? {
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
            4 => host(input.arbitrary()?),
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
            7 => {
                let mut state = Vec::new();
                transport.save(&mut state).expect("any state is saved");
                assert!(state.len() <= MAX_STATE_BYTES);
                let damage: u8 = input.arbitrary()?;
                let at = input.choose_index(state.len())?;
                state[at] ^= damage;
                let _ = transport.restore(&mut &state[..]);
            }
            8 => poke(input.arbitrary::<u16>()?.into(), &vsock_header(input)?),
            _ => worker.step(),
        }
    }
    worker.step();
    Ok(())
}

/// One that is likely to meet a connection.
fn vsock_header(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let (guest_port, host_port) = (input.int_in_range(0..=1)?, *input.choose(&[0, 1 << 30])?);
    let (len, op) = (input.arbitrary::<u8>()?, input.int_in_range(0..=8)?);
    let route = [
        CID,
        0,
        2,
        0,
        guest_port,
        host_port,
        len.into(),
        1 | op << 16,
    ];
    let rest: [u32; 3] = input.arbitrary()?;
    Ok((route
        .iter()
        .chain(&rest)
        .flat_map(|word| word.to_le_bytes()))
    .collect())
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
    for queue in 0..4 {
        set(0x30, queue);
        set(0x38, QUEUE_SIZE);
        ([0x80, 0x90, 0xA0].into_iter().zip(&mut places))
            .for_each(|(register, at)| set(register, at));
        set(0x44, 1);
    }
    set(0x70, 15);
}
