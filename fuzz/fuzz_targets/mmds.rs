//! What a guest sends to the metadata service, in this process: any frames, and TCP segments that are
//! likely to meet a connection. Nothing may panic or hang, and version 2 gives nothing away to a
//! guest that has no token.
#![no_main]

use std::sync::Arc;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use memory_backend::{Memory, PlainMemory};
use mmds::{Endpoint, Store, Version};

const ADDRESS: [u8; 4] = [169, 254, 77, 7];
const SECRET: &[u8] = b"3f9c1e77b2";
const PORTS: usize = 20;
const SYN: u8 = 2;
const ACK: u8 = 16;
/// The places of a segment and of its payload in a frame.
const TCP: usize = 34;
const PAYLOAD: usize = 54;
const REQUESTS: [&[u8]; 3] = [
    b"GET /key HTTP/1.1\r\n",
    b"PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 9\r\n",
    b"\r\n",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // It ends when the input does.
    let _ = drive(&mut Unstructured::new(input));
});

/// For one port of the guest: the number of its next byte, and of ours.
#[derive(Clone, Copy, Default)]
struct Numbers {
    sent: u32,
    received: u32,
}

fn drive(input: &mut Unstructured<'_>) -> Result<()> {
    let (room, version) = (
        Store::room_for(4096, 1),
        *input.choose(&[Version::V1, Version::V2])?,
    );
    let memory = Arc::new(PlainMemory::new(room).expect("memory"));
    let store = Arc::new(Store::new(memory.clone(), 0..room, 4096, 1).expect("room"));
    let document = [br#"{"list": [1, {}], "key": ""#, SECRET, br#""}"#].concat();
    store.put(&document).expect("JSON");
    let mut endpoint = Endpoint::new(store, 0, ADDRESS.into(), version);
    let mut connections = [Numbers::default(); PORTS];

    while !input.is_empty() {
        let port = if input.ratio(7, 8)? {
            0
        } else {
            input.choose_index(PORTS)?
        };
        let numbers = &mut connections[port];
        let mut frame = match input.int_in_range(0..=7)? {
            0 => input.arbitrary::<&[u8]>()?.to_vec(),
            1 | 2 => segment(port, numbers, SYN, &[]),
            3 | 4 => segment(port, numbers, ACK, input.choose(&REQUESTS)?),
            5 => segment(port, numbers, input.arbitrary()?, &[]),
            _ => {
                let len = input.arbitrary::<u8>()?.into();
                segment(port, numbers, ACK, input.bytes(len)?)
            }
        };
        if input.ratio(1, 8)? {
            let at = input.choose_index(frame.len())?;
            frame[at] = input.arbitrary()?;
        }
        endpoint.intercept(&frame);
        endpoint.serve();

        while let Some(len) = endpoint
            .next_len()
            .filter(|_| input.ratio(7, 8) != Ok(false))
        {
            let mut reply = memory.buffer(len).expect("a frame fits a buffer");
            if endpoint.take_next(&mut reply).expect("plain memory") && len >= PAYLOAD {
                assert!(
                    version == Version::V1 || !reply.windows(SECRET.len()).any(|it| it == SECRET)
                );
                acknowledge(&reply[TCP..], &mut connections);
            }
        }
    }
    endpoint.reset();
    Ok(())
}

fn acknowledge(segment: &[u8], connections: &mut [Numbers]) {
    let number = u32::from_be_bytes(segment[4..8].try_into().expect("four bytes"));
    let payload = segment.len() - usize::from(segment[12] >> 4) * 4;
    let len = payload as u32 + u32::from(segment[13] & 3 != 0);
    if let Some(numbers) = connections
        .get_mut(usize::from(segment[3]))
        .filter(|_| len > 0)
    {
        numbers.received = number.wrapping_add(len);
    }
}

fn segment(port: usize, numbers: &mut Numbers, flags: u8, data: &[u8]) -> Vec<u8> {
    let [high, low] = (40 + data.len() as u16).to_be_bytes();
    let mut ip = [
        &[0x45, 0, high, low, 0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 2][..],
        &ADDRESS,
    ]
    .concat();
    let sum: u32 = ip
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    ip[10..12].copy_from_slice(&(0xFFFF - sum % 0xFFFF).to_be_bytes()[2..]);
    if flags == SYN {
        numbers.sent = 0;
    }
    let both = [numbers.sent, numbers.received]
        .map(u32::to_be_bytes)
        .concat();
    numbers.sent += data.len() as u32 + u32::from(flags & 3 != 0);
    let (ports, rest) = (
        [4, port as u8, 0, 80],
        [0x50, flags, 0xFF, 0xFF, 0, 0, 0, 0],
    );
    [&[2; 12][..], &[8, 0], &ip, &ports, &both, &rest, data].concat()
}
