//! A guest's driver, as far as the tests need one. It shares no code with the devices.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::{Duration, Instant};

use memory_backend::{Config, EncryptedMemory, LockKey, Memory, PAGE_SIZE};
use virtio_devices::{Device, GuestRam, MAX_STATE_BYTES, MmioTransport, Region};

pub const RAM: usize = 8 << 20;
/// Rings and headers lie below this, and payloads from here on.
pub const PAYLOAD: usize = 1 << 20;
pub const STATUS: u64 = 0x70;
pub const NEEDS_RESET: u32 = 0x40;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const SIZE: u16 = 16;
pub const PATIENCE: Duration = Duration::from_secs(120);
const QUEUES: usize = 4;

/// Address, length, flags and the next index.
pub type Descriptor = (u64, u32, u16, u16);

pub struct Driver {
    pub transport: Arc<MmioTransport>,
    pub memory: Arc<EncryptedMemory>,
    pub offered: [u16; QUEUES],
    /// How many used entries [`Self::collect`] has returned.
    pub collected: [u16; QUEUES],
    /// The worker thread's folder in `/proc`.
    worker: PathBuf,
}

impl Driver {
    /// A device that has been set up, in the smallest Clear.
    pub fn new(device: Device) -> Self {
        Self::on(device, memory())
    }

    pub fn on(device: Device, memory: Arc<EncryptedMemory>) -> Self {
        let mut driver = Self::before_set_up(device, memory);
        driver.set_up();
        driver
    }

    pub fn before_set_up(device: Device, memory: Arc<EncryptedMemory>) -> Self {
        let whole = Region {
            address: 0,
            offset: 0,
            len: RAM,
        };
        let ram = Arc::new(GuestRam::new(memory.clone(), &[whole]));
        let (transport, worker) = MmioTransport::new(device, ram).unwrap();
        let (sender, thread) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let own = std::fs::read_link("/proc/thread-self").unwrap();
            sender.send(own).unwrap();
            worker.run().unwrap();
        });
        Self {
            transport: Arc::new(transport),
            memory,
            offered: [0; QUEUES],
            collected: [0; QUEUES],
            worker: Path::new("/proc").join(thread.recv().unwrap()),
        }
    }

    /// Waits until the device has done all that it is going to. A kick or input wakes its worker at
    /// once, so one that sleeps in its `ppoll` has acted on all that came before.
    pub fn settle(&self) {
        let read = |name| std::fs::read_to_string(self.worker.join(name)).unwrap();
        eventually(|| {
            let sleeps = read("status").contains("State:\tS");
            (sleeps && read("wchan").contains("poll")).then_some(())
        });
    }

    pub fn save(&self) -> Vec<u8> {
        assert!(self.transport.pause(Instant::now() + PATIENCE));
        let mut state = Vec::new();
        self.transport.save(&mut state).unwrap();
        assert!(state.len() <= MAX_STATE_BYTES);
        state
    }

    /// Goes on with `device`, as after a snapshot and a restore.
    pub fn migrate(&mut self, device: Device) {
        let (state, new) = (
            self.save(),
            Self::before_set_up(device, self.memory.clone()),
        );
        let mut rest = &state[..];
        new.transport.restore(&mut rest).unwrap();
        assert!(rest.is_empty());
        (self.transport, self.worker) = (new.transport, new.worker);
    }

    /// Locks and unlocks as the VMM does, but with no time for the request in hand.
    pub fn lock_and_unlock(transport: &MmioTransport, memory: &EncryptedMemory) {
        let (mut frozen, mut state) = (transport.freeze(Instant::now()), Vec::new());
        frozen.take_state(&mut state).unwrap();
        let key = LockKey::generate().unwrap();
        let bytes = key.expose().to_vec();
        memory.lock(key, &state).unwrap();
        std::thread::sleep(Duration::from_micros(200));
        let state = memory.unlock(&bytes).unwrap();
        frozen.put_state(&mut &state[..]).unwrap();
    }

    pub fn counter(&self, name: &str) -> u64 {
        let counters = self.transport.counters().read();
        counters.iter().find(|(n, _)| *n == name).unwrap().1
    }

    /// Resets the device and accepts all of its features.
    pub fn set_up(&mut self) {
        self.set_up_without(0);
    }

    pub fn set_up_without(&mut self, features: u64) {
        self.set_up_queues(features, QUEUES);
    }

    pub fn set_up_queues(&mut self, features: u64, queues: usize) {
        self.set(STATUS, 0);
        (self.offered, self.collected) = Default::default();
        (self.memory.write(ring(0), &[0; 3 * QUEUES * PAGE_SIZE])).unwrap();
        self.set(STATUS, 3);
        for half in 0..2 {
            self.set(0x14, half);
            self.set(0x24, half);
            self.set(0x20, self.get(0x10) & !(features >> (32 * half)) as u32);
        }
        self.set(STATUS, 11);
        for queue in 0..queues {
            self.set(0x30, queue as u32);
            self.set(0x38, SIZE.into());
            for (part, register) in [0x80, 0x90, 0xA0].into_iter().enumerate() {
                self.set(register, (ring(queue) + part * PAGE_SIZE) as u32);
            }
            self.set(0x44, 1);
        }
        self.set(STATUS, 15);
        assert_eq!(self.get(STATUS), 15);
    }

    pub fn get(&self, register: u64) -> u32 {
        let mut value = [0; 4];
        self.transport.read(register, &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set(&self, register: u64, value: u32) {
        self.transport.write(register, &value.to_le_bytes());
    }

    /// Offers a chain of `readable` and then `writable` ranges.
    pub fn offer(
        &mut self,
        queue: usize,
        readable: &[(usize, usize)],
        writable: &[(usize, usize)],
    ) {
        let ranges = readable
            .iter()
            .map(|r| (r, 0))
            .chain(writable.iter().map(|w| (w, WRITE)));
        let mut chain: Vec<Descriptor> = (ranges.zip(1..))
            .map(|((&(at, len), flags), next)| (at as u64, len as u32, flags | NEXT, next))
            .collect();
        chain.last_mut().unwrap().2 &= !NEXT;
        self.offer_raw(queue, &chain);
    }

    /// Offers the chain that starts at the first of `table`. One chain is in flight at a time.
    pub fn offer_raw(&mut self, queue: usize, table: &[Descriptor]) {
        for (index, (address, len, flags, next)) in table.iter().enumerate() {
            let bytes = [
                &address.to_le_bytes()[..],
                &len.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            self.memory
                .write(ring(queue) + 16 * index, &bytes.concat())
                .unwrap();
        }
        // Every entry of the available ring is zero already. Ask for an interrupt, then publish.
        let available = ring(queue) + PAGE_SIZE;
        self.word(available + 4 + 2 * usize::from(SIZE))
            .store(self.offered[queue], SeqCst);
        self.offered[queue] += 1;
        self.word(available + 2).store(self.offered[queue], SeqCst);
        self.set(0x50, queue as u32);
    }

    /// Offers one range as descriptor `index`. Many such chains can be in flight.
    pub fn post(&mut self, queue: usize, index: u16, (at, len): (usize, usize), flags: u16) {
        let descriptor = [at as u64, len as u64 | u64::from(flags) << 32].map(u64::to_le_bytes);
        let place = ring(queue) + 16 * usize::from(index);
        for (half, bytes) in (place..).step_by(2).zip(descriptor.concat().chunks(2)) {
            (self.word(half)).store(u16::from_le_bytes([bytes[0], bytes[1]]), SeqCst);
        }
        let available = ring(queue) + PAGE_SIZE;
        (self.word(available + 4 + 2 * usize::from(self.offered[queue] % SIZE)))
            .store(index, SeqCst);
        self.offered[queue] = self.offered[queue].wrapping_add(1);
        self.word(available + 2).store(self.offered[queue], SeqCst);
        self.set(0x50, queue as u32);
    }

    /// The next chain that the device has used, and the bytes that it wrote.
    pub fn collect(&mut self, queue: usize) -> Option<(u16, usize)> {
        let used = ring(queue) + 2 * PAGE_SIZE;
        if self.word(used + 2).load(SeqCst) == self.collected[queue] {
            return None;
        }
        let entry = used + 4 + 8 * usize::from(self.collected[queue] % SIZE);
        self.collected[queue] = self.collected[queue].wrapping_add(1);
        let [index, low, high] = [0, 4, 6].map(|at| self.word(entry + at).load(SeqCst));
        Some((index, usize::from(low) | usize::from(high) << 16))
    }

    /// Whether an interrupt for a change of configuration is pending. It is then acknowledged.
    pub fn take_config_interrupt(&self) -> bool {
        let is_pending = self.get(0x60) & 2 != 0 && self.transport.interrupt_event().read().is_ok();
        self.set(0x64, 2);
        is_pending
    }

    /// Waits for the interrupt. Returns the bytes written, or `None` if the device has failed.
    pub fn wait(&self, queue: usize) -> Option<usize> {
        let (used, start) = (ring(queue) + 2 * PAGE_SIZE, Instant::now());
        while self.transport.interrupt_event().read().is_err() {
            assert!(start.elapsed() < PATIENCE, "no interrupt");
            std::thread::sleep(Duration::from_micros(50));
        }
        let causes = self.get(0x60);
        self.set(0x64, causes);
        if self.get(STATUS) & NEEDS_RESET != 0 {
            assert_eq!(causes, 2);
            return None;
        }
        assert_eq!(
            (causes, self.word(used + 2).load(SeqCst)),
            (1, self.offered[queue])
        );
        let len = used + 4 + 8 * usize::from((self.offered[queue] - 1) % SIZE) + 4;
        Some(u32::from_le_bytes(self.read(len, 4).try_into().unwrap()) as usize)
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes).unwrap();
        bytes
    }

    /// Two bytes through the mapping, as a vCPU reaches them.
    pub fn word(&self, offset: usize) -> &AtomicU16 {
        assert!(offset < RAM && offset.is_multiple_of(2));
        // SAFETY: it is aligned and inside the memory, which lives as long as `self`.
        unsafe { AtomicU16::from_ptr(self.memory.as_ptr().add(offset).cast()) }
    }

    /// Asserts that no payload page is in Clear, nor has been since the start.
    pub fn assert_no_payload_entered_clear(&self) {
        let payload_in_clear = || {
            self.memory
                .hook_mapped_pages()
                .iter()
                .any(|page| page * PAGE_SIZE >= PAYLOAD)
        };
        assert!(!payload_in_clear());
        let stats = self.memory.stats();
        assert!(stats.evictions == 0 && stats.peak <= 128, "{stats:?}");
        // The control: the same look finds a page that a vCPU has touched.
        self.word(PAYLOAD).load(SeqCst);
        assert!(payload_in_clear());
    }
}

/// A queue's descriptor table; its available and used rings are on the next two pages.
pub fn ring(queue: usize) -> usize {
    (1 + 3 * queue) * PAGE_SIZE
}

/// Memory with the smallest Clear.
pub fn memory() -> Arc<EncryptedMemory> {
    let mut config = Config::new(RAM);
    config.clear_pages = 128;
    Arc::new(EncryptedMemory::new(config).unwrap())
}

/// Polls until `attempt` gives something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(50));
    }
}
