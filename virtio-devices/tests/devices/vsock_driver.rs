//! A guest's vsock driver, a packet at a time.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use memory_backend::{AccessError, Memory};
use tempfile::TempDir;
use virtio_devices::Device;

use crate::driver::{Driver, PATIENCE, PAYLOAD, SIZE, WRITE, eventually};

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;
pub const CID: u32 = 42;
const HEADER: usize = 44;
const ROOM: usize = 4096;
const OUTBOX: usize = 2 * PAYLOAD;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    pub host_port: u32,
    pub guest_port: u32,
    pub op: u16,
    pub flags: u32,
    pub window: u32,
    pub forwarded: u32,
    pub payload: Vec<u8>,
}

impl Packet {
    /// Another packet on the same connection, with a window that never closes.
    pub fn with(&self, op: u16, payload: &[u8]) -> Self {
        Self {
            host_port: self.host_port,
            guest_port: self.guest_port,
            op,
            window: 1 << 30,
            payload: payload.into(),
            ..Self::default()
        }
    }

    pub fn shutdown(&self, flags: u32) -> Self {
        Self {
            flags,
            ..self.with(SHUTDOWN, &[])
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let words = [
            CID,
            0,
            2,
            0,
            self.guest_port,
            self.host_port,
            self.payload.len() as u32,
            1 | u32::from(self.op) << 16,
            self.flags,
            self.window,
            self.forwarded,
        ];
        [&words.map(u32::to_le_bytes).concat()[..], &self.payload].concat()
    }

    fn decode(bytes: &[u8]) -> Self {
        let word = |index: usize| u32::from_le_bytes(bytes[4 * index..][..4].try_into().unwrap());
        assert_eq!([0, 1, 2, 3].map(word), [2, 0, CID, 0]);
        assert_eq!(
            (word(6) as usize, word(7) as u16),
            (bytes.len() - HEADER, 1)
        );
        Self {
            host_port: word(4),
            guest_port: word(5),
            op: (word(7) >> 16) as u16,
            flags: word(8),
            window: word(9),
            forwarded: word(10),
            payload: bytes[HEADER..].into(),
        }
    }
}

pub struct Guest {
    pub driver: Driver,
    folder: TempDir,
    /// Packets that came while another connection's were wanted.
    others: VecDeque<Packet>,
}

impl Guest {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mut guest = Self {
            driver: Driver::new(device(&folder)),
            folder,
            others: VecDeque::new(),
        };
        (0..SIZE).for_each(|index| guest.post(index));
        guest
    }

    pub fn migrate(&mut self) {
        self.folder = TempDir::new().unwrap();
        self.driver.migrate(device(&self.folder));
    }

    fn post(&mut self, index: u16) {
        let place = (PAYLOAD + usize::from(index) * ROOM, ROOM);
        self.driver.post(0, index, place, WRITE);
    }

    pub fn send(&mut self, packet: &Packet) {
        self.send_raw(&packet.encode());
    }

    pub fn send_raw(&mut self, bytes: &[u8]) {
        once_unlocked(|| self.driver.memory.write(OUTBOX, bytes));
        self.driver.post(1, 0, (OUTBOX, bytes.len()), 0);
        eventually(|| self.driver.collect(1));
    }

    pub fn poll(&mut self) -> Option<Packet> {
        self.others.pop_front().or_else(|| self.take_from_ring())
    }

    fn take_from_ring(&mut self) -> Option<Packet> {
        let (index, len) = self.driver.collect(0)?;
        let (at, mut bytes) = (PAYLOAD + usize::from(index) * ROOM, vec![0; len]);
        once_unlocked(|| self.driver.memory.read(at, &mut bytes));
        self.post(index);
        Some(Packet::decode(&bytes))
    }

    /// The next packet for `guest_port`.
    #[track_caller]
    pub fn receive(&mut self, guest_port: u32) -> Packet {
        eventually(|| {
            loop {
                if let Some(at) = self.others.iter().position(|p| p.guest_port == guest_port) {
                    return self.others.remove(at);
                }
                let packet = self.take_from_ring()?;
                self.others.push_back(packet);
            }
        })
    }

    #[track_caller]
    pub fn expect(&mut self, guest_port: u32, op: u16) -> Packet {
        let packet = self.receive(guest_port);
        assert_eq!(packet.op, op, "{packet:?}");
        packet
    }

    #[track_caller]
    pub fn expect_silence(&mut self) {
        self.driver.settle();
        assert_eq!(self.poll(), None);
    }

    /// Connects to the device's socket, and writes `greeting`.
    pub fn knock(&self, greeting: &str) -> UnixStream {
        let mut stream = UnixStream::connect(path(&self.folder, "")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(greeting.as_bytes()).unwrap();
        stream
    }

    /// A connection from the host to `port`, and its request.
    pub fn accept(&mut self, port: u32) -> (UnixStream, Packet) {
        let stream = self.knock(&format!("CONNECT {port}\n"));
        let request = self.expect(port, REQUEST);
        self.send(&request.with(RESPONSE, &[]));
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line).unwrap();
        assert_eq!(line, format!("OK {}\n", request.host_port));
        (stream, request)
    }

    pub fn listen_on_host(&self, port: u32) -> UnixListener {
        UnixListener::bind(path(&self.folder, &format!("_{port}"))).unwrap()
    }
}

fn path(folder: &TempDir, suffix: &str) -> PathBuf {
    folder.path().join(format!("v.sock{suffix}"))
}

fn device(folder: &TempDir) -> Device {
    let path = path(folder, "");
    Device::vsock(UnixListener::bind(&path).unwrap(), &path, CID).unwrap()
}

fn once_unlocked(mut access: impl FnMut() -> Result<(), AccessError>) {
    eventually(|| Some(access()).filter(|result| !matches!(result, Err(AccessError::Locked))))
        .unwrap();
}
