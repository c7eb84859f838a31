//! Pauses, saves, locks and wipes a VM from any thread.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use control::Lifecycle;
use memory_backend::EncryptedMemory;
use parking_lot::Mutex;
use virtio_devices::Counters;
use virtio_devices::block::{Disk, Drive};

use crate::config::{Medium, Plug, Stamp, VmConfig};
use crate::devices::{Bays, Handles, Label};
use crate::disk::{self, Lengthen};
use crate::error::ControlError;
use crate::event::{Request, Stopper};
use crate::snapshot::{SnapshotError, files};

/// How long a snapshot waits for I/O in hand.
const PATIENCE: Duration = Duration::from_secs(10);

/// A handle on a VM. Requests wait until [`Vm::run`](crate::Vm::run) is called.
#[derive(Clone)]
pub struct Controller {
    pub(crate) stopper: Stopper,
    pub(crate) memory: Weak<EncryptedMemory>,
    pub(crate) life: Lifecycle,
    pub(crate) is_paused: Arc<AtomicBool>,
    /// Resolved, and with the changes since the start.
    pub(crate) config: Arc<Mutex<VmConfig>>,
    /// Held by a snapshot, and by what must not happen during one: a resume, or a change of a drive
    /// or of the metadata.
    pub(crate) changing: Arc<Mutex<()>>,
    /// During a backup: the bytes of the disks that it has been through, and all of them.
    pub(crate) copied: Arc<Mutex<Option<(u64, u64)>>>,
    pub(crate) devices: Weak<Handles>,
    pub(crate) bays: Weak<Bays>,
    pub(crate) counters: Arc<[(Label, Counters)]>,
}

impl Controller {
    /// Locks and unlocks the VM. A lock pauses it, and seals its RAM, its registers and its keys under
    /// a key that only [`VmConfig::lock_to`], or else the host's recipients, can unwrap.
    pub fn lifecycle(&self) -> &Lifecycle {
        &self.life
    }

    /// Whether a lock is in force.
    pub fn is_locked(&self) -> bool {
        self.life.wrapped_key().is_some()
    }

    /// Stops the vCPUs and the devices. Unlike a lock, it seals nothing.
    pub fn pause(&self) -> Result<(), ControlError> {
        self.stopper.ask(Request::Pause)
    }

    /// Undoes [`Self::pause`], once any snapshot has been saved. A VM that was restored paused now
    /// locks its drives, or stays paused.
    pub fn resume(&self) -> Result<(), ControlError> {
        let _changing = self.changing.lock();
        if self.is_locked() {
            return Err(ControlError::Locked);
        }
        let (devices, config) = (self.devices()?, self.config.lock().clone());
        let check =
            |index: usize, it: &Disk| disk::check_restored(it, &config.disks[index], &config);
        Drive::claim_all(devices.drives.iter().map(|it| &it.drive), check)?;
        self.stopper.ask(Request::Resume)
    }

    /// Whether it has been paused.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    /// Types Ctrl-Alt-Del. Most guests then shut down and reset, which ends the VM.
    pub fn send_ctrl_alt_del(&self) -> Result<(), ControlError> {
        self.stopper.ask(Request::CtrlAltDel)
    }

    /// The numbers of the [bays](VmConfig::bays). They count the virtio devices that the firmware lists.
    pub fn bays(&self) -> Range<usize> {
        self.bays.upgrade().map_or(0..0, |it| it.numbers())
    }

    /// Fills an empty bay of a VM that runs. The guest then has to bind its driver to it.
    pub fn plug(&self, bay: usize, plug: Plug) -> Result<(), ControlError> {
        self.stopper.ask(Request::Plug(bay, Box::new(plug)))
    }

    /// Empties it again, and returns once its files are closed. The guest should have let go of it.
    pub fn unplug(&self, bay: usize) {
        self.bays.upgrade().inspect(|bays| bays.empty(bay));
    }

    /// Saves a paused VM, encrypted to [`VmConfig::lock_to`]. Any snapshot at those paths is
    /// replaced in one step, once the new one is on the disk.
    pub fn snapshot(&self, snapshot_path: &Path, mem_file_path: &Path) -> Result<(), ControlError> {
        self.save(Some(snapshot_path), mem_file_path)
    }

    /// The same, with only the memory file, which has everything. No other kind of file is replaced.
    pub fn snapshot_in_one_file(&self, path: &Path) -> Result<(), ControlError> {
        files::check_replaceable(path)?;
        self.save(None, path)
    }

    pub(super) fn check_can_be_saved(&self) -> Result<(), SnapshotError> {
        let config = self.config.lock();
        if !config.encryption {
            Err(SnapshotError::NotEncrypted)
        } else if self.life.snapshot_recipients().is_none() {
            Err(SnapshotError::NoRecipient)
        } else if config.bays > 0
            || config
                .disks
                .iter()
                .any(|it| matches!(it.medium, Medium::Served(_)))
        {
            Err(SnapshotError::Container)
        } else if !config.shares.is_empty() {
            Err(SnapshotError::Share)
        } else {
            Ok(())
        }
    }

    fn save(&self, marker_path: Option<&Path>, memory_path: &Path) -> Result<(), ControlError> {
        self.check_can_be_saved()?;
        if self
            .config
            .lock()
            .disks
            .iter()
            .any(|it| it.medium != Medium::Path)
        {
            return Err(SnapshotError::Scratch.into());
        }
        let _changing = self.changing.lock();
        self.when_settled(|| {
            files::replace((marker_path, memory_path), |file| self.save_to(file))
        })?;
        tracing::info!("the VM is saved in {}", memory_path.display());
        Ok(())
    }

    /// Slow I/O is waited for here and not in the supervisor, where it would hold up a lock.
    pub(super) fn when_settled(
        &self,
        save: impl Fn() -> Result<(), ControlError>,
    ) -> Result<(), ControlError> {
        let start = Instant::now();
        loop {
            match save() {
                Err(ControlError::Snapshot(SnapshotError::Busy(_)))
                    if start.elapsed() < PATIENCE => {}
                outcome => return outcome,
            }
        }
    }

    /// Makes a disk's file longer, and tells the guest. Returns false if this VM has no such disk.
    pub fn lengthen(&self, request: &Lengthen) -> Result<bool, ControlError> {
        let (devices, _changing) = (self.devices()?, self.changing.lock());
        let plugged = self
            .bays
            .upgrade()
            .map(|it| it.plugged())
            .unwrap_or_default();
        let drives = devices.drives.iter().map(|it| &it.drive);
        let is_it = |drive: &&Drive| {
            let disk = drive.disk();
            let about = disk.file().and_then(|it| it.metadata().ok());
            disk.is_claimed() && about.is_some_and(|it| request.is_for(&it))
        };
        match drives
            .chain(plugged.iter().flat_map(|it| &it.drive))
            .find(is_it)
        {
            None => Ok(false),
            Some(_) if self.is_locked() => Err(ControlError::Locked),
            Some(drive) => drive
                .lengthen(request.file_bytes)
                .map(|()| true)
                .map_err(ControlError::Lengthen),
        }
    }

    pub(super) fn save_to(&self, file: File) -> Result<(), ControlError> {
        // A flush would wait behind a write that is stuck, so the devices must be still first.
        self.stopper.ask(Request::Settle)?;
        let stamps = self.stamps()?;
        for (disk, stamp) in self.config.lock().disks.iter_mut().zip(stamps) {
            disk.stamp = stamp.or(disk.stamp.take());
        }
        self.stopper.ask(Request::Save(file))
    }

    /// `None` for a disk that a restored guest has not had yet, whose stamp still holds.
    fn stamps(&self) -> Result<Vec<Option<Stamp>>, ControlError> {
        let stamp = |drive: &Drive| drive.disk().is_claimed().then(|| disk::stamp::of(drive));
        let devices = self.devices()?;
        let stamps = devices.drives.iter().map(|it| stamp(&it.drive).transpose());
        Ok(stamps
            .collect::<Result<_, _>>()
            .map_err(SnapshotError::Save)?)
    }

    pub(crate) fn devices(&self) -> Result<Arc<Handles>, ControlError> {
        self.devices.upgrade().ok_or(ControlError::Ended)
    }

    pub(crate) fn metadata(&self) -> Result<Option<Arc<mmds::Store>>, ControlError> {
        Ok(self.devices()?.metadata.clone())
    }

    /// Destroys the keys and Clear on this thread, whatever the others are doing, and ends the VM.
    pub fn wipe(&self) {
        // It has been logged.
        let _ = self.life.wipe();
    }
}
