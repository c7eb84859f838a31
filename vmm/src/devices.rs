//! Opens the virtio devices and wires them to KVM.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use virtio_devices::block::Disk;
use virtio_devices::net::Tap;
use virtio_devices::{Device, GuestRam, MmioTransport, QUEUE_NOTIFY_OFFSET, Worker};

use crate::error::During;
use crate::{Error, VmConfig, layout};

pub(crate) fn open_disks(config: &VmConfig) -> Result<Vec<Device>, Error> {
    let disks = config
        .disks
        .iter()
        .map(|disk| Disk::open(&disk.path, disk.read_only));
    disks.map(|disk| Ok(Device::block(disk?))).collect()
}

pub(crate) fn open_taps(config: &VmConfig) -> Result<Vec<Device>, Error> {
    let taps = config.taps.iter();
    taps.map(|name| Ok(Device::net(Tap::open(name)?, mac_for(name))))
        .collect()
}

/// Gives each device its address and interrupt. Neither kicks nor interrupts then leave the kernel.
pub(crate) fn attach(
    devices: Vec<Device>,
    vm: &VmFd,
    ram: &Arc<GuestRam>,
) -> Result<(Vec<MmioTransport>, Vec<Worker>), Error> {
    let attach = |(device, (address, irq)): (Device, (u32, u32))| {
        let (transport, worker) = MmioTransport::new(device, Arc::clone(ram))?;
        let notify = IoEventAddress::Mmio(u64::from(address) + QUEUE_NOTIFY_OFFSET);
        vm.register_ioevent(transport.kick_event(), &notify, NoDatamatch)?;
        vm.register_irqfd(transport.interrupt_event(), irq)?;
        Ok((transport, worker))
    };
    let attached: std::io::Result<_> = devices
        .into_iter()
        .zip(layout::virtio_slots())
        .map(attach)
        .collect();
    attached.during("attach a virtio device")
}

/// A locally administered address. It is the same on each run, so that neighbours' ARP caches stay
/// right, and differs between taps and between hosts.
fn mac_for(tap: &str) -> [u8; 6] {
    let mut hasher = DefaultHasher::new();
    (tap, std::fs::read("/etc/machine-id").ok()).hash(&mut hasher);
    let [a, b, c, d, e, ..] = hasher.finish().to_le_bytes();
    [0x06, a, b, c, d, e]
}
