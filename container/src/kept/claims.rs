//! Lets a disk have one writer, or only readers, and names the container that is in the way.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::VOLUME_FILE;
use crate::error::{During, Result, refuse};
use crate::store::{self, MONITOR_LOCK, PROXY_LOCK};

/// A lock on a folder, and whether it is only for reading.
type Claim = (File, bool);

/// The claims in one pod, whose containers may all write to a volume, since one kernel has it.
#[derive(Clone, Default)]
pub(crate) struct PodsClaims(Arc<Mutex<HashMap<PathBuf, Weak<Claim>>>>);

/// Locks on the folders of a container's disks. They come before any look at what a folder holds, and
/// last as long as the container has its VM.
pub(crate) struct Claims {
    /// The folder with the containers' state.
    pub(crate) root: PathBuf,
    /// The id of the folder of the pod's VM. Only that VM's process then takes locks.
    pub(crate) pod: Option<String>,
    pods: Option<PodsClaims>,
    locks: Vec<Arc<Claim>>,
}

impl Claims {
    pub(crate) fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            pod: None,
            pods: None,
            locks: Vec::new(),
        }
    }

    /// For the process of a pod's VM.
    pub(crate) fn among(mut self, pods: &PodsClaims) -> Self {
        self.pods = Some(pods.clone());
        self
    }

    /// For a disk that has a folder to itself.
    pub(crate) fn take(&mut self, file: &Path, read_only: bool) -> Result<()> {
        self.check(file, read_only)?;
        let folder = file.parent().unwrap_or(file);
        let Some(PodsClaims(all)) = &self.pods else {
            let own = self.pod.is_none().then(|| lock(folder, read_only));
            self.locks.extend(own.transpose()?);
            return Ok(());
        };
        let mut all = all.lock();
        all.retain(|_, claim| claim.strong_count() > 0);
        let claim = match all.get(folder).and_then(Weak::upgrade) {
            Some(claim) if claim.1 && !read_only => {
                return refuse(format_args!(
                    "another container of this pod has {folder:?} read-only. Start the one that writes first."
                ));
            }
            claim => claim.map_or_else(|| lock(folder, read_only), Ok)?,
        };
        all.insert(folder.into(), Arc::downgrade(&claim));
        self.locks.push(claim);
        Ok(())
    }

    /// Refuses a disk that another container has. It waits for one that is only writing it out.
    pub(crate) fn check(&self, file: &Path, read_only: bool) -> Result<()> {
        for (other, record) in store::all_known(&self.root) {
            let is_beside = self.pod.is_some() && other.pod() == self.pod;
            let folder = record.shared.iter().find(|it| file == it.join(VOLUME_FILE));
            let mut its = record
                .disks
                .iter()
                .filter(|(its, _)| its == file && !is_beside);
            let name = record.name.as_ref().unwrap_or(&other.id);
            let refusal = match (folder, its.find(|(_, writes)| *writes || !read_only)) {
                (_, Some((_, writes))) => format!(
                    "{file:?} is in use by the container {name:?}, which {}. An encrypted volume has one \
                     writer, or else only readers (:ro).",
                    if *writes { "writes to it" } else { "reads it" },
                ),
                (Some(folder), _) if !read_only => format!(
                    "{folder:?} cannot become a volume while the container {name:?} has it as an ordinary \
                     folder. Stop that first."
                ),
                _ => continue,
            };
            if !other.is_held(PROXY_LOCK) {
                other.await_release(MONITOR_LOCK);
            } else if other.is_held(MONITOR_LOCK) {
                return refuse(refusal);
            }
        }
        Ok(())
    }
}

fn lock(folder: &Path, read_only: bool) -> Result<Arc<Claim>> {
    let open = File::open(folder).during(format_args!("open {folder:?}"))?;
    let locked = match read_only {
        true => open.try_lock_shared(),
        false => open.try_lock(),
    };
    if let Err(TryLockError::WouldBlock) = locked {
        return refuse(format_args!(
            "{folder:?} is in use by another container or command"
        ));
    }
    locked.during(format_args!("lock {folder:?}"))?;
    Ok(Arc::new((open, read_only)))
}
