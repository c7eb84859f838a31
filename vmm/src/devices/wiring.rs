//! Gives a virtio device its address, its interrupt and its thread.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use virtio_devices::{Device, GuestRam, MmioTransport, QUEUE_NOTIFY_OFFSET, Worker};

use crate::error::{During, Error};
use crate::event::Stopper;
use crate::sandbox::{Role, Sandbox};

/// An address and an interrupt line.
pub(super) type Window = (u32, u32);

fn doorbell(address: u32) -> IoEventAddress {
    IoEventAddress::Mmio(u64::from(address) + QUEUE_NOTIFY_OFFSET)
}

/// Neither kicks nor interrupts then leave the kernel.
pub(super) fn connect(
    device: Device,
    (address, irq): Window,
    vm: &VmFd,
    ram: &Arc<GuestRam>,
) -> io::Result<(Arc<MmioTransport>, Worker)> {
    let (transport, worker) = MmioTransport::new(device, Arc::clone(ram))?;
    vm.register_irqfd(transport.interrupt_event(), irq)?;
    vm.register_ioevent(transport.kick_event(), &doorbell(address), NoDatamatch)?;
    Ok((Arc::new(transport), worker))
}

/// The interrupt goes with its descriptor.
pub(super) fn disconnect(transport: &MmioTransport, (address, _): Window, vm: &VmFd) {
    // If it stays, the next device there is refused.
    let _ = vm.unregister_ioevent(transport.kick_event(), &doorbell(address), NoDatamatch);
}

pub(crate) fn start(
    worker: Worker,
    number: usize,
    sandbox: Sandbox,
    stopper: &Stopper,
) -> Result<JoinHandle<()>, Error> {
    stopper.spawn(format!("virtio{number}"), move || {
        let places = worker.places();
        let role = match &places {
            Some(places) => Role::Share(places),
            None if worker.needs_sockets() => Role::Vsock,
            None => Role::Device,
        };
        sandbox.enter(role).during("confine a device")?;
        worker.run().during("wait for I/O").map(|()| None)
    })
}
