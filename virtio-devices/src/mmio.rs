//! The virtio-mmio registers, version 2 (4.2.2).

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use memory_backend::KernelCode;
use parking_lot::Mutex;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueT};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::link::Link;
use crate::queue::{Interrupt, QUEUE_SIZE, Virtqueue};
use crate::shared::{Live, Shared};
use crate::{Counters, Device, GuestRam, Worker};

/// The register whose writes may go straight to [`MmioTransport::kick_event`].
pub const QUEUE_NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
/// Packets go round all of a receive ring's buffers, so those are part of the guest's working set.
/// Half of this many still hold the longest packet.
const RECEIVE_RING: u32 = 128;
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;

/// The vCPU side of a device.
pub struct MmioTransport {
    pub(crate) kind: u32,
    pub(crate) offered: u64,
    pub(crate) link: Arc<Link>,
    pub(crate) required_queues: usize,
    pub(crate) ram: Arc<GuestRam>,
    pub(crate) registers: Mutex<Registers>,
    pub(crate) shared: Arc<Shared>,
}

#[derive(Default)]
pub(crate) struct Registers {
    status: u32,
    offered_select: u32,
    accepted_select: u32,
    pub(crate) accepted: u64,
    queue_select: u32,
    pub(crate) queues: Vec<Queue>,
}

impl Registers {
    pub(crate) fn new(queues: usize) -> Self {
        let queue = |_| Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        Self {
            queues: (0..queues).map(queue).collect(),
            ..Self::default()
        }
    }

    /// The status, and the registers that select among others.
    pub(crate) fn selectors(&mut self) -> [&mut u32; 4] {
        [
            &mut self.status,
            &mut self.offered_select,
            &mut self.accepted_select,
            &mut self.queue_select,
        ]
    }

    fn queue(&mut self) -> Option<&mut Queue> {
        self.queues.get_mut(self.queue_select as usize)
    }
}

impl MmioTransport {
    /// Splits `device` into its registers and its worker.
    pub fn new(device: Device, ram: Arc<GuestRam>) -> io::Result<(Self, Worker)> {
        let event = || EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK);
        let shared = Arc::new(Shared {
            live: Mutex::new(None),
            interrupt: Arc::new(Interrupt {
                causes: 0.into(),
                line: event()?,
            }),
            kick: event()?,
            needs_reset: false.into(),
            was_reset: false.into(),
            is_paused: false.into(),
            stop: false.into(),
            counters: device.counters,
        });
        device.link.attach(&shared);
        let transport = Self {
            kind: device.kind,
            offered: device.features | VERSION_1 | EVENT_IDX,
            link: device.link,
            required_queues: device.queues - device.optional_queues,
            ram,
            registers: Mutex::new(Registers::new(device.queues)),
            shared: Arc::clone(&shared),
        };
        let worker = Worker {
            shared,
            handler: device.handler,
            kind: device.kind,
            has_warned: false,
        };
        Ok((transport, worker))
    }

    /// Written to for each interrupt.
    pub fn interrupt_event(&self) -> &EventFd {
        &self.shared.interrupt.line
    }

    /// Writing to it notifies the device, as a write to [`QUEUE_NOTIFY_OFFSET`] does.
    pub fn kick_event(&self) -> &EventFd {
        &self.shared.kick
    }

    /// What the device has done so far.
    pub fn counters(&self) -> Counters {
        self.shared.counters.clone()
    }

    /// Lets no request start until [`Self::resume`], and waits until `deadline` for the one in
    /// hand. Once this has returned true, the device leaves the guest's memory alone.
    pub fn pause(&self, deadline: Instant) -> bool {
        self.shared.is_paused.store(true, SeqCst);
        self.shared.live.try_lock_until(deadline).is_some()
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self) {
        self.shared.is_paused.store(false, SeqCst);
        self.shared.kick();
    }

    /// Does what a reset of the machine would. Call it after [`Self::pause`].
    pub fn reset_from_outside(&self) {
        self.reset(&mut self.registers.lock());
    }

    /// Ends the worker after the request in hand.
    pub fn stop(&self) {
        self.shared.stop.store(true, SeqCst);
        self.shared.kick();
    }

    /// A guest's read. Whatever is not defined reads as zeros.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else {
            return;
        };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.link.read(start as usize, data);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset).to_le_bytes());
        }
    }

    /// The same where there is no device yet. Its ID is 0, which a driver passes over (4.2.3.1.1).
    pub fn read_placeholder(offset: u64, data: &mut [u8]) {
        let value = match u32::try_from(offset) {
            Ok(VIRTIO_MMIO_MAGIC_VALUE) => MAGIC,
            Ok(VIRTIO_MMIO_VERSION) => VERSION,
            _ => 0,
        };
        data.fill(0);
        if data.len() == 4 {
            data.copy_from_slice(&value.to_le_bytes());
        }
    }

    fn register(&self, offset: u32) -> u32 {
        let mut registers = self.registers.lock();
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.kind,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let shift = registers.offered_select.saturating_mul(32);
                (self.offered.checked_shr(shift).unwrap_or(0) & 0xFFFF_FFFF) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX
                if (self.kind, registers.queue_select) == (VIRTIO_ID_NET, 0) =>
            {
                RECEIVE_RING
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => registers.queue().map_or(0, |q| q.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => registers.queue().map_or(0, |q| q.ready().into()),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.shared.interrupt.causes.load(SeqCst),
            VIRTIO_MMIO_STATUS if self.shared.needs_reset.load(SeqCst) => {
                registers.status | VIRTIO_CONFIG_S_NEEDS_RESET
            }
            VIRTIO_MMIO_STATUS => registers.status,
            VIRTIO_MMIO_CONFIG_GENERATION => self.link.config.lock().generation,
            // There is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// A guest's write. Whatever is not defined is ignored.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(offset), Ok(bytes)) = (u32::try_from(offset), data.try_into()) else {
            return;
        };
        let value = u32::from_le_bytes(bytes);
        let mut registers = self.registers.lock();
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.offered_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.accepted_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0
                    && registers.accepted_select < 2
                {
                    let shift = registers.accepted_select * 32;
                    registers.accepted &= !(0xFFFF_FFFF << shift);
                    registers.accepted |= u64::from(value) << shift;
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.shared.kick(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.shared.interrupt.causes.fetch_and(!value, SeqCst);
            }
            VIRTIO_MMIO_STATUS if value == 0 => {
                // It may be another kernel, after a kexec, which uses the pages of the first for data.
                if registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
                    self.ram.memory().set_kernel_code(KernelCode::default());
                }
                self.reset(&mut registers);
            }
            VIRTIO_MMIO_STATUS => self.set_status(&mut registers, value),
            VIRTIO_MMIO_CONFIG.. => {
                (self.link).write((offset - VIRTIO_MMIO_CONFIG) as usize, bytes)
            }
            _ => {
                if let Some(queue) = registers.queue() {
                    set_up_queue(queue, offset, value);
                }
            }
        }
    }

    fn reset(&self, registers: &mut Registers) {
        let mut live = self.shared.live.lock();
        if live.take().is_some() {
            self.shared.was_reset.store(true, SeqCst);
            self.shared.kick();
        }
        self.link.reset();
        *registers = Registers::new(registers.queues.len());
        self.shared.needs_reset.store(false, SeqCst);
        self.shared.interrupt.causes.store(0, SeqCst);
    }

    fn set_status(&self, registers: &mut Registers, value: u32) {
        let mut new_bits = value & !registers.status;
        if registers.accepted & !self.offered != 0 || registers.accepted & VERSION_1 == 0 {
            new_bits &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        registers.status |= new_bits;
        if new_bits & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            let live = self.activate(registers);
            if live.is_none() {
                self.shared.fail();
            }
            *self.shared.live.lock() = live;
            self.link.activate();
            self.shared.kick();
        }
    }

    /// The worker gets its own copy of the queues, which later writes to registers cannot change.
    fn activate(&self, registers: &Registers) -> Option<Live> {
        let features = registers.accepted;
        let is_agreed = registers.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        let (required, optional) = registers.queues.split_at(self.required_queues);
        let in_use = (required.iter()).chain(optional.iter().take_while(|queue| queue.ready()));
        let queues = in_use.map(|queue| {
            let mut queue = Queue::try_from(queue.state()).ok()?;
            queue.set_event_idx(features & EVENT_IDX != 0);
            (is_agreed && queue.is_valid(self.ram.rings())).then(|| self.virtqueue(queue))
        });
        let queues = queues.collect::<Option<_>>()?;
        Some(Live { queues, features })
    }

    pub(crate) fn virtqueue(&self, queue: Queue) -> Virtqueue {
        Virtqueue {
            queue,
            peeked: Default::default(),
            ram: Arc::clone(&self.ram),
            interrupt: Arc::clone(&self.shared.interrupt),
        }
    }
}

impl Drop for MmioTransport {
    fn drop(&mut self) {
        self.stop();
    }
}

fn set_up_queue(queue: &mut Queue, offset: u32, value: u32) {
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => queue.set_size(u16::try_from(value).unwrap_or(0)),
        VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
        _ => {}
    }
}
