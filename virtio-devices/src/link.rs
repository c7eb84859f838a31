//! What a device shares with the host's handle on it: above all, its configuration space (2.5).

use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_CONFIG;

use crate::shared::Shared;

/// None of its methods waits for the worker or for the guest's memory.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) config: Mutex<Config>,
    /// The offsets of the 32-bit fields that the driver writes.
    pub(crate) writable: &'static [usize],
    /// A number of the device's own, which a snapshot keeps.
    pub(crate) saved_number: AtomicU32,
    /// Set by a restore, for the device to clear.
    pub(crate) was_restored: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Config {
    pub(crate) bytes: Vec<u8>,
    pub(crate) generation: u32,
    /// Between DRIVER_OK and a reset, when the driver may be interrupted.
    pub(crate) is_driven: bool,
    /// It has changed since the driver last heard.
    pub(crate) is_unannounced: bool,
    shared: Weak<Shared>,
}

impl Link {
    pub(crate) fn new(bytes: Vec<u8>, writable: &'static [usize]) -> Arc<Self> {
        let mut link = Self {
            writable,
            ..Self::default()
        };
        link.config.get_mut().bytes = bytes;
        Arc::new(link)
    }

    pub(crate) fn attach(&self, shared: &Arc<Shared>) {
        self.config.lock().shared = Arc::downgrade(shared);
    }

    /// Gives the device a turn.
    pub(crate) fn kick(&self) {
        (self.config.lock().shared.upgrade()).inspect(|shared| shared.kick());
    }

    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) {
        let config = self.config.lock();
        (data.iter_mut().zip(config.bytes.iter().skip(offset))).for_each(|(to, from)| *to = *from);
    }

    pub(crate) fn field(&self, offset: usize) -> u32 {
        let mut field = [0; 4];
        self.read(offset, &mut field);
        u32::from_le_bytes(field)
    }

    /// The driver's write.
    pub(crate) fn write(&self, offset: usize, field: [u8; 4]) {
        if self.writable.contains(&offset) {
            self.config.lock().bytes[offset..][..4].copy_from_slice(&field);
        }
    }

    /// The host's write, of which the driver is told.
    pub(crate) fn change(&self, offset: usize, data: &[u8]) {
        let mut config = self.config.lock();
        config.bytes[offset..][..data.len()].copy_from_slice(data);
        config.changed();
    }

    pub(crate) fn activate(&self) {
        let mut config = self.config.lock();
        config.is_driven = true;
        config.announce();
    }

    pub(crate) fn reset(&self) {
        (self.writable.iter()).for_each(|&offset| self.write(offset, [0; 4]));
        let mut config = self.config.lock();
        (config.is_driven, config.is_unannounced) = (false, false);
    }
}

impl Config {
    pub(crate) fn changed(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        self.is_unannounced = true;
        self.announce();
    }

    fn announce(&mut self) {
        if self.is_driven
            && std::mem::take(&mut self.is_unannounced)
            && let Some(shared) = self.shared.upgrade()
        {
            shared.interrupt.raise(VIRTIO_MMIO_INT_CONFIG);
        }
    }
}
