//! Routes a vCPU's port and memory-mapped I/O to the devices. Where none is, reads give ones.

use std::sync::Arc;

use virtio_devices::MmioTransport;

use super::{Bays, BootTimer, PanicWatch, panic};
use crate::event::Signal;
use crate::layout::{
    KEYBOARD_PORT, PM_CONTROL_PORT, PM_ENABLE_PORT, PM_STATUS_PORT, PVPANIC_PORT, RESET_COMMAND,
    RESET_PORT, SERIAL_PORTS, SLEEP_PORT, SLEEP_S5, VIRTIO_BASE, VIRTIO_SIZE,
};
use crate::legacy::{Console, Keyboard};

/// The sleep control register's SLP_EN bit, with the type in bits 2 to 4 (ACPI 6.5, 4.8.3.7).
const POWER_OFF: u8 = 1 << 5 | SLEEP_S5 << 2;
/// The low bit of the PM1 control register, whose high byte is like the sleep control register.
const ACPI_IS_ON: u16 = 1;
/// The one enable bit that a kernel sets and reads back.
const GLOBAL_LOCK: u16 = 1 << 5;

/// What a write to a port means for the whole VM.
pub(crate) enum Effect {
    PowerOff,
    Signal(Signal),
}

pub(crate) struct Bus {
    pub(crate) console: Console,
    pub(crate) keyboard: Keyboard,
    pub(crate) boot_timer: Option<BootTimer>,
    pub(crate) panic: PanicWatch,
    pub(crate) virtio: Vec<Arc<MmioTransport>>,
    pub(crate) bays: Arc<Bays>,
}

impl Bus {
    /// Those of the start, and those that are in bays now.
    pub(crate) fn transports(&self) -> Vec<Arc<MmioTransport>> {
        let plugged = self.bays.plugged();
        let all = self
            .virtio
            .iter()
            .chain(plugged.iter().map(|it| &it.transport));
        all.cloned().collect()
    }

    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        match port {
            _ if SERIAL_PORTS.contains(&port) => {
                data.fill_with(|| self.console.read(register(port)))
            }
            KEYBOARD_PORT => data.fill_with(|| self.keyboard.read()),
            RESET_PORT => data.fill(self.keyboard.status()),
            PVPANIC_PORT => data.fill(panic::EVENTS),
            SLEEP_PORT | PM_STATUS_PORT => data.fill(0),
            PM_ENABLE_PORT if data.len() == 2 => data.copy_from_slice(&GLOBAL_LOCK.to_le_bytes()),
            PM_CONTROL_PORT if data.len() == 2 => data.copy_from_slice(&ACPI_IS_ON.to_le_bytes()),
            _ => data.fill(0xFF),
        }
    }

    pub(crate) fn write_port(&self, port: u16, data: &[u8]) -> Option<Effect> {
        match (port, data) {
            (RESET_PORT, [RESET_COMMAND]) => return Some(Effect::Signal(Signal::Reboot)),
            (PVPANIC_PORT, &[events]) => return self.panic.report(events).map(Effect::Signal),
            (RESET_PORT, &[command]) => self.keyboard.command(command),
            (KEYBOARD_PORT, &[byte]) => self.keyboard.write(byte),
            (SLEEP_PORT, [POWER_OFF]) | (PM_CONTROL_PORT, [_, POWER_OFF]) => {
                return Some(Effect::PowerOff);
            }
            _ if SERIAL_PORTS.contains(&port) => {
                for &byte in data {
                    self.console.write(register(port), byte);
                    if port == SERIAL_PORTS.start {
                        self.panic.overhear(byte);
                    }
                }
            }
            _ => {}
        }
        None
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xFF);
        self.with_virtio_at(address, |device, offset| match device {
            Some(device) => device.read(offset, data),
            None => MmioTransport::read_placeholder(offset, data),
        });
    }

    pub(crate) fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some(timer) = &self.boot_timer {
            timer.write(address, data);
        }
        self.with_virtio_at(address, |device, offset| {
            device.inspect(|device| device.write(offset, data));
        });
    }

    /// `access` gets no device in an empty bay, and is not called outside the windows.
    fn with_virtio_at(&self, address: u64, access: impl FnOnce(Option<&MmioTransport>, u64)) {
        let Some(offset) = address.checked_sub(VIRTIO_BASE.into()) else {
            return;
        };
        let size = u64::from(VIRTIO_SIZE);
        let number = usize::try_from(offset / size).unwrap_or(usize::MAX);
        if let Some(device) = self.virtio.get(number) {
            access(Some(device), offset % size);
        } else if let Some(bay) = self.bays.at(number) {
            access(bay.as_ref().map(|it| &*it.transport), offset % size);
        }
    }
}

fn register(port: u16) -> u8 {
    (port & 7) as u8
}
