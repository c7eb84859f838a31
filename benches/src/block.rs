//! A guest's block driver, without the guest: it keeps a number of requests in flight.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::Instant;

use memory_backend::{EncryptedMemory, Memory, PAGE_SIZE};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use virtio_devices::{Device, GuestRam, MmioTransport, Region};

const QUEUE: u16 = 128;
const TABLE: usize = PAGE_SIZE;
const AVAILABLE: usize = 2 * PAGE_SIZE;
const USED: usize = 3 * PAGE_SIZE;
/// For each request its header, and then its status.
const HEADERS: usize = 4 * PAGE_SIZE;
const DATA: usize = 8 * PAGE_SIZE;
const NEXT: usize = 1;
const WRITABLE: usize = 2;

/// Requests of one kind.
#[derive(Clone, Copy)]
pub struct Load {
    /// Or else they are reads.
    pub is_write: bool,
    /// The bytes of each.
    pub len: usize,
    /// How many are in flight, up to 42.
    pub depth: u16,
}

/// A block device that has been set up.
pub struct Driver {
    transport: MmioTransport,
    memory: Arc<EncryptedMemory>,
    offered: u16,
}

impl Driver {
    /// Accepts all features of the `device`.
    pub fn new(device: Device, memory: Arc<EncryptedMemory>) -> Self {
        let whole = Region {
            address: 0,
            offset: 0,
            len: memory.size(),
        };
        let ram = Arc::new(GuestRam::new(memory.clone(), &[whole]));
        let (transport, worker) = MmioTransport::new(device, ram).expect("a device");
        std::thread::spawn(|| worker.run());
        let driver = Self {
            transport,
            memory,
            offered: 0,
        };
        driver.set(0x70, 3);
        for half in 0..2 {
            let mut features = [0; 4];
            driver.set(0x14, half);
            driver.transport.read(0x10, &mut features);
            driver.set(0x24, half);
            driver.transport.write(0x20, &features);
        }
        let queue = [(0x38, QUEUE.into()), (0x80, TABLE), (0x90, AVAILABLE)];
        let rest = [(0xA0, USED), (0x44, 1), (0x70, 15)];
        for (register, value) in [&[(0x70, 11)][..], &queue, &rest].concat() {
            driver.set(register, value);
        }
        driver
    }

    /// Makes a request at each of `offsets`, and returns the seconds that all took. The buffers are in
    /// Clear, as those of a program that does direct I/O are.
    pub fn run(&mut self, load: Load, mut offsets: impl Iterator<Item = usize>) -> f64 {
        for at in (0..usize::from(load.depth) * load.len).step_by(PAGE_SIZE) {
            self.word(DATA + at).store(1, SeqCst);
        }
        let (start, mut collected) = (Instant::now(), self.offered);
        let mut free: Vec<_> = (0..load.depth).collect();
        loop {
            for (slot, offset) in free.drain(..).zip(&mut offsets) {
                self.offer(slot, load, offset);
            }
            if collected == self.offered {
                return start.elapsed().as_secs_f64();
            }
            self.set(0x50, 0);
            let used = self.wait_past(collected);
            while collected != used {
                let entry = USED + 4 + 8 * usize::from(collected % QUEUE);
                let slot = self.word(entry).load(SeqCst) / 3;
                assert_eq!(self.word(header(slot) + 16).load(SeqCst), 0, "an I/O error");
                free.push(slot);
                collected = collected.wrapping_add(1);
            }
        }
    }

    fn offer(&mut self, slot: u16, load: Load, offset: usize) {
        let (first, data) = (3 * usize::from(slot), DATA + usize::from(slot) * load.len);
        self.put(header(slot), [load.is_write.into(), offset / 512]);
        let direction = if load.is_write { 0 } else { WRITABLE };
        let chain = [
            (header(slot), 16, NEXT),
            (data, load.len, NEXT | direction),
            (header(slot) + 16, 1, WRITABLE),
        ];
        for (index, (address, len, flags)) in (first..).zip(chain) {
            let rest = len | flags << 32 | (index + 1) << 48;
            self.put(TABLE + 16 * index, [address, rest]);
        }
        let entry = AVAILABLE + 4 + 2 * usize::from(self.offered % QUEUE);
        self.word(entry).store(3 * slot, SeqCst);
        self.offered = self.offered.wrapping_add(1);
        self.word(AVAILABLE + 2).store(self.offered, SeqCst);
    }

    /// Sleeps until the device has used more than `count` requests, and returns how many.
    fn wait_past(&self, count: u16) -> u16 {
        let interrupt = self.transport.interrupt_event();
        #[allow(unsafe_code)]
        // SAFETY: the transport keeps it open.
        let file = unsafe { BorrowedFd::borrow_raw(interrupt.as_raw_fd()) };
        (self.word(AVAILABLE + 4 + 2 * usize::from(QUEUE))).store(count, SeqCst);
        while self.word(USED + 2).load(SeqCst) == count {
            let mut files = [PollFd::new(file, PollFlags::POLLIN)];
            poll(&mut files, PollTimeout::NONE).expect("poll");
            let _ = interrupt.read();
        }
        self.word(USED + 2).load(SeqCst)
    }

    fn set(&self, register: u64, value: usize) {
        self.transport.write(register, &value.to_le_bytes()[..4]);
    }

    fn put(&self, at: usize, values: [usize; 2]) {
        let bytes = values.map(usize::to_le_bytes);
        for (at, half) in (at..).step_by(2).zip(bytes.as_flattened().as_chunks().0) {
            self.word(at).store(u16::from_le_bytes(*half), SeqCst);
        }
    }

    fn word(&self, offset: usize) -> &AtomicU16 {
        assert!(offset < self.memory.size() && offset.is_multiple_of(2));
        #[allow(unsafe_code)]
        // SAFETY: it is aligned and inside the memory, which lives as long as `self`.
        unsafe {
            AtomicU16::from_ptr(self.memory.as_ptr().add(offset).cast())
        }
    }
}

fn header(slot: u16) -> usize {
    HEADERS + 32 * usize::from(slot)
}
