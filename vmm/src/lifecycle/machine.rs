//! What is particular to a VM in a lock, an unlock and a wipe.

use std::path::{Path, absolute};
use std::sync::{Arc, Weak};
use std::time::Duration;

use control::{Attempt, Failure, Report, Subject};
use memory_backend::{EncryptedMemory, Secret};
use parking_lot::Mutex;

use crate::config::{DiskConfig, Medium, Plug, VmConfig};
use crate::devices::{Bays, Handles};
use crate::error::ControlError;
use crate::event::{Request, Stopper};

/// How long a lock waits for a request that has read the metadata, and still works on its copy.
const METADATA: Duration = Duration::from_millis(500);

pub(crate) struct Machine {
    pub(crate) stopper: Stopper,
    pub(crate) memory: Weak<EncryptedMemory>,
    pub(crate) devices: Weak<Handles>,
    pub(crate) bays: Weak<Bays>,
    pub(crate) config: Arc<Mutex<VmConfig>>,
}

impl Machine {
    /// After a lock or a wipe, which leave such a write whole.
    fn check_no_write_is_stuck(&self) -> Result<(), ControlError> {
        let Some((devices, bays)) = self.devices.upgrade().zip(self.bays.upgrade()) else {
            return Ok(());
        };
        let plugged = bays.plugged();
        let drives = devices.drives.iter().map(|it| &it.drive);
        let mut drives = drives.chain(plugged.iter().flat_map(|it| &it.drive));
        let mut shares = (devices.shares.iter()).chain(plugged.iter().flat_map(|it| &it.share));
        let drive = drives.find(|it| it.is_writing_plaintext());
        let share = || shares.find_map(|it| it.busy_at().map(Into::into));
        let stuck = drive.map(|it| it.disk().path().into()).or_else(share);
        stuck.map_or(Ok(()), |path| Err(ControlError::StuckWrite(path)))
    }

    /// With what is in the bays among its disks and shares.
    fn present_config(&self) -> VmConfig {
        let mut config = self.config.lock().clone();
        for plugged in self.bays.upgrade().iter().flat_map(|it| it.plugged()) {
            match plugged.config.clone() {
                Plug::Disk(disk) => config.disks.push(disk),
                Plug::Share(share) => config.shares.push(share),
            }
        }
        config
    }

    /// Whether a file that opens its disks is still on the host. No lock removes that.
    fn has_key_file(&self) -> bool {
        let config = self.present_config();
        let is_kept = |disk: &DiskConfig| disk.must_be_encrypted && disk.medium == Medium::Path;
        config.disks.iter().any(is_kept) && config.disk_keys.files().any(Path::is_file)
    }
}

impl Subject for Machine {
    fn name(&self) -> &'static str {
        "VM"
    }

    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        if attempt.is_first() {
            attempt.seal(|key| {
                self.stopper.ask(Request::Lock(key))?;
                if let Some(store) = self.devices.upgrade().and_then(|it| it.metadata.clone()) {
                    store.settle(METADATA);
                }
                Ok(())
            })?;
        }
        Ok(self.check_no_write_is_stuck()?)
    }

    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure> {
        // The vCPUs stay out of the guest until the supervisor has their registers.
        let state = self.memory()?.unlock(&keys[0])?;
        Ok(self.stopper.ask(Request::Unlock(state))?)
    }

    /// On the caller's thread, whatever the others are doing.
    fn wipe(&self) -> Result<(), Failure> {
        let wiped = self.memory.upgrade().map(|memory| memory.wipe());
        let outcome = wiped.unwrap_or(Ok(())).map_err(ControlError::from);
        let outcome = outcome.and_then(|()| self.check_no_write_is_stuck());
        if let Err(error) = &outcome {
            tracing::error!("{error}");
        }
        self.stopper.stop();
        Ok(outcome?)
    }

    fn memory(&self) -> Result<Arc<EncryptedMemory>, Failure> {
        let why_not = || match self.config.lock().encryption {
            true => ControlError::Ended,
            false => ControlError::NotEncrypted,
        };
        Ok(self.memory.upgrade().ok_or_else(why_not)?)
    }

    fn report(&self) -> Result<Report, Failure> {
        let mut report = Report::of(&*self.memory()?);
        report.clear.disk_key_file = self.has_key_file();
        let config = self.present_config();
        let exports = config.shares.iter().flat_map(|share| &share.exports);
        let writable = exports.filter(|export| !export.read_only);
        report.clear.plaintext_folders = writable
            .map(|it| absolute(&it.path).unwrap_or_default().display().to_string())
            .collect();
        Ok(report)
    }
}
