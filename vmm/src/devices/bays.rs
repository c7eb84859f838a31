//! Places for disks and shared folders that come and go while the guest runs.
//!
//! A *bay* is a virtio window that the firmware lists from the start. While it is empty it has the
//! device ID 0, which a driver passes over. The guest is not told of a change: it has to bind its driver
//! to a bay that has been filled, and to unbind it before the bay is emptied.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use kvm_ioctls::VmFd;
use parking_lot::{Mutex, RwLock};
use virtio_devices::balloon::Discard;
use virtio_devices::block::Drive;
use virtio_devices::share::Share;
use virtio_devices::{Device, MmioTransport, RateLimiter};

use super::drives::DriveHandle;
use super::wiring::{self, Window};
use crate::config::{Plug, VmConfig};
use crate::error::{During, Error};
use crate::event::Stopper;
use crate::memory::Ram;
use crate::{disk, layout};

/// A device in a bay.
pub(crate) struct Plugged {
    pub(crate) transport: Arc<MmioTransport>,
    pub(crate) config: Plug,
    pub(crate) drive: Option<Drive>,
    pub(crate) share: Option<Share>,
    key_pages: Range<usize>,
    worker: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct Bays {
    /// The number of the first one's window.
    first: usize,
    all: Vec<(Window, RwLock<Option<Arc<Plugged>>>)>,
    vm: Weak<VmFd>,
    discard: Weak<dyn Discard>,
}

impl Bays {
    pub(crate) fn new(config: &VmConfig, vm: &Arc<VmFd>, ram: &Ram) -> Self {
        let first = config.device_count();
        let windows = layout::virtio_windows(first, config.bays).skip(first);
        Self {
            first,
            all: windows.map(|it| (it, RwLock::default())).collect(),
            vm: Arc::downgrade(vm),
            discard: Arc::downgrade(&ram.discard),
        }
    }

    /// The numbers of their windows.
    pub(crate) fn numbers(&self) -> Range<usize> {
        self.first..self.first + self.all.len()
    }

    fn place(&self, number: usize) -> Option<&(Window, RwLock<Option<Arc<Plugged>>>)> {
        self.all.get(number.checked_sub(self.first)?)
    }

    /// `None` if that window is no bay.
    pub(crate) fn at(&self, number: usize) -> Option<Option<Arc<Plugged>>> {
        Some(self.place(number)?.1.read().clone())
    }

    pub(crate) fn plugged(&self) -> Vec<Arc<Plugged>> {
        self.all
            .iter()
            .filter_map(|it| it.1.read().clone())
            .collect()
    }

    /// Only the supervisor calls it, so that no lock comes while a key is on its way into the memory.
    pub(crate) fn fill(
        &self,
        (number, plug): (usize, Plug),
        (config, vm, ram): (&VmConfig, &VmFd, &Ram),
        stopper: &Stopper,
    ) -> Result<(), Error> {
        let free = self.place(number).filter(|it| it.1.read().is_none());
        let missing = std::io::Error::from(std::io::ErrorKind::ResourceBusy);
        let (window, place) = free.ok_or(missing).during("find a free bay")?;
        let section = config.disks.len() + number - self.first;
        let (device, drive, share) = match &plug {
            Plug::Disk(disk) => {
                let _keys = config.disk_keys.for_now();
                let opened = (disk, disk::open(disk, config, false)?);
                let drive = DriveHandle::new(opened, RateLimiter::default(), ram, section)?.drive;
                (Device::drive(&drive), Some(drive), None)
            }
            Plug::Share(share) => {
                let share = Share::open(&share.tag, &share.exports)?;
                (Device::share(&share), None, Some(share))
            }
        };
        let (transport, worker) =
            wiring::connect(device, *window, vm, &ram.guest).during("attach a virtio device")?;
        let worker = wiring::start(worker, number, config.sandbox(), stopper)
            .inspect_err(|_| wiring::disconnect(&transport, *window, vm))?;
        *place.write() = Some(Arc::new(Plugged {
            transport,
            config: plug,
            drive,
            share,
            key_pages: ram.key_pages(section),
            worker: Mutex::new(Some(worker)),
        }));
        Ok(())
    }

    /// Returns once the device's files are closed. A lock sees the device for as long as it works.
    pub(crate) fn empty(&self, number: usize) {
        let (Some((window, place)), Some(Some(plugged))) = (self.place(number), self.at(number))
        else {
            return;
        };
        plugged.transport.stop();
        let worker = plugged.worker.lock().take();
        worker.into_iter().for_each(|it| _ = it.join());
        if let Some((vm, memory)) = self.vm.upgrade().zip(self.discard.upgrade()) {
            wiring::disconnect(&plugged.transport, *window, &vm);
            // In a locked memory the key stays sealed, until the next disk's replaces it.
            let _ = memory.discard(plugged.key_pages.clone());
        }
        *place.write() = None;
    }

    pub(crate) fn take_threads(&self) -> Vec<JoinHandle<()>> {
        let all = self.plugged();
        all.iter()
            .filter_map(|it| it.worker.lock().take())
            .collect()
    }
}
