//! Pauses, saves, locks and wipes a VM from any thread.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memory_backend::EncryptedMemory;
use parking_lot::Mutex;
use virtio_devices::Counters;
use virtio_devices::block::{Disk, Drive};

use crate::config::{DiskConfig, Medium, Stamp, VmConfig};
use crate::devices::{Handles, Label};
use crate::disk;
use crate::error::ControlError;
use crate::event::{Event, Exit, Request, Stopper};
use crate::snapshot::{SnapshotError, files};
use crate::vcpu::clock;

/// How long a snapshot waits for I/O in hand.
const PATIENCE: Duration = Duration::from_secs(10);

/// A handle on a VM. Requests wait until [`Vm::run`](crate::Vm::run) is called.
#[derive(Clone)]
pub struct Controller {
    pub(crate) stopper: Stopper,
    pub(crate) memory: Weak<EncryptedMemory>,
    pub(crate) can_lock: bool,
    pub(crate) wrapped_key: Arc<Mutex<Option<String>>>,
    /// When the last ping was sent, so that one which waits behind a snapshot counts.
    pub(crate) pinged: Arc<Mutex<Duration>>,
    pub(crate) is_paused: Arc<AtomicBool>,
    /// Resolved, and with the changes since the start.
    pub(crate) config: Arc<Mutex<VmConfig>>,
    /// Held by a snapshot, and by what must not happen during one: a resume, or a change of a drive
    /// or of the metadata.
    pub(crate) changing: Arc<Mutex<()>>,
    pub(crate) devices: Weak<Handles>,
    pub(crate) counters: Arc<[(Label, Counters)]>,
}

impl Controller {
    /// Pauses the VM, and seals its RAM, its registers and its keys under a key that only
    /// [`VmConfig::lock_to`](crate::VmConfig::lock_to) can unwrap. A locked VM stays as it is.
    ///
    /// The program's allocator should wipe what is freed, as `cryptvmm`'s does.
    pub fn lock(&self) -> Result<(), ControlError> {
        self.ask(Request::Lock)
    }

    /// The key of the lock as an armoured age file, while the VM is locked.
    pub fn wrapped_key(&self) -> Option<String> {
        self.wrapped_key.lock().clone()
    }

    /// Resumes the VM, given the unwrapped key.
    pub fn unlock(&self, key: &[u8]) -> Result<(), ControlError> {
        self.ask(Request::Unlock(key.into()))
    }

    /// Starts [`VmConfig::lock_unless_pinged`](crate::VmConfig::lock_unless_pinged) again.
    pub fn ping(&self) -> Result<(), ControlError> {
        *self.pinged.lock() = clock::now();
        self.ask(Request::Ping)
    }

    /// Stops the vCPUs and the devices. Unlike a lock, it seals nothing.
    pub fn pause(&self) -> Result<(), ControlError> {
        self.ask(Request::Pause)
    }

    /// Undoes [`Self::pause`], once any snapshot has been saved. A VM that was restored paused now
    /// locks its drives, or stays paused.
    pub fn resume(&self) -> Result<(), ControlError> {
        let _changing = self.changing.lock();
        if self.wrapped_key().is_some() {
            return Err(ControlError::Locked);
        }
        let (devices, config) = (self.devices()?, self.config.lock().clone());
        let check =
            |index: usize, it: &Disk| disk::check_restored(it, &config.disks[index], &config);
        Drive::claim_all(devices.drives.iter().map(|it| &it.drive), check)?;
        self.ask(Request::Resume)
    }

    /// Whether it has been paused.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    /// Types Ctrl-Alt-Del. Most guests then shut down and reset, which ends the VM.
    pub fn send_ctrl_alt_del(&self) -> Result<(), ControlError> {
        self.ask(Request::CtrlAltDel)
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

    fn save(&self, marker_path: Option<&Path>, memory_path: &Path) -> Result<(), ControlError> {
        let is_lasting = |disk: &DiskConfig| disk.medium == Medium::Path;
        if !self.config.lock().encryption {
            return Err(SnapshotError::NotEncrypted.into());
        } else if !self.can_lock {
            return Err(SnapshotError::NoRecipient.into());
        } else if !self.config.lock().disks.iter().all(is_lasting) {
            return Err(SnapshotError::Scratch.into());
        }
        let _changing = self.changing.lock();
        let start = Instant::now();
        // Slow I/O is waited for here and not in the supervisor, where it would hold up a lock.
        loop {
            match files::replace((marker_path, memory_path), |file| self.save_to(file)) {
                Err(ControlError::Snapshot(SnapshotError::Busy(_)))
                    if start.elapsed() < PATIENCE => {}
                outcome => break outcome?,
            }
        }
        tracing::info!("the VM is saved in {}", memory_path.display());
        Ok(())
    }

    fn save_to(&self, file: File) -> Result<(), ControlError> {
        // A flush would wait behind a write that is stuck, so the devices must be still first.
        self.ask(Request::Settle)?;
        let stamps = self.stamps()?;
        for (disk, stamp) in self.config.lock().disks.iter_mut().zip(stamps) {
            disk.stamp = stamp.or(disk.stamp.take());
        }
        self.ask(Request::Save(file))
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
        let _ = self.try_wipe();
    }

    fn try_wipe(&self) -> Result<(), ControlError> {
        let wiped = self.memory.upgrade().map(|memory| memory.wipe());
        let outcome = wiped.unwrap_or(Ok(())).map_err(ControlError::from);
        let outcome = outcome.and_then(|()| self.check_no_write_is_stuck());
        if let Err(error) = &outcome {
            tracing::error!("{error}");
        }
        self.stopper.send(Event::End(Ok(Exit::Stopped)));
        outcome
    }

    /// After a lock or a wipe, which leave such a write whole.
    pub(crate) fn check_no_write_is_stuck(&self) -> Result<(), ControlError> {
        let drives = self.devices.upgrade();
        let mut drives = drives.iter().flat_map(|it| &it.drives);
        match drives.find(|it| it.drive.is_writing_plaintext()) {
            Some(stuck) => Err(ControlError::StuckWrite(stuck.drive.disk().path().into())),
            None => Ok(()),
        }
    }

    fn ask(&self, request: Request) -> Result<(), ControlError> {
        let (reply, answer) = channel();
        self.stopper.send(Event::Request(request, reply));
        answer.recv().unwrap_or(Err(ControlError::Ended))
    }
}

impl control::Machine for Controller {
    fn can_lock(&self) -> bool {
        self.can_lock
    }

    fn wrapped_key(&self) -> Option<String> {
        self.wrapped_key()
    }

    fn has_key_file(&self) -> bool {
        let config = self.config.lock().clone();
        let is_kept = |disk: &DiskConfig| disk.must_be_encrypted && disk.medium == Medium::Path;
        config.disks.iter().any(is_kept) && config.disk_keys.files().any(Path::is_file)
    }

    fn lock(&self) -> Result<(), String> {
        self.lock().map_err(|error| error.to_string())
    }

    fn unlock(&self, key: &[u8]) -> Result<(), String> {
        self.unlock(key).map_err(|error| error.to_string())
    }

    fn ping(&self) -> Result<(), String> {
        self.ping().map_err(|error| error.to_string())
    }

    fn wipe(&self) -> Result<(), String> {
        self.try_wipe().map_err(|error| error.to_string())
    }
}
