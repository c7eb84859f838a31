//! Lets a disk have one writer, or only readers, and names the container that is in the way.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::VOLUME_FILE;
use crate::error::{During, Result, refuse};
use crate::store::{self, MONITOR_LOCK, PROXY_LOCK};

/// Locks on the folders of a container's disks. They come before any look at what a folder holds, and
/// last as long as the VM's process.
pub(crate) struct Claims {
    /// The folder with the containers' state.
    root: PathBuf,
    locks: Vec<File>,
}

impl Claims {
    pub(crate) fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            locks: Vec::new(),
        }
    }

    /// For a disk that has a folder to itself.
    pub(crate) fn take(&mut self, file: &Path, read_only: bool) -> Result<()> {
        self.check(file, read_only)?;
        let folder = file.parent().unwrap_or(file);
        let open = File::open(folder).during(format_args!("open {folder:?}"))?;
        match if read_only {
            open.try_lock_shared()
        } else {
            open.try_lock()
        } {
            Err(TryLockError::WouldBlock) => {
                return refuse(format_args!(
                    "{folder:?} is in use by another container or command"
                ));
            }
            locked => locked.during(format_args!("lock {folder:?}"))?,
        }
        self.locks.push(open);
        Ok(())
    }

    /// Refuses a disk that another container has. It waits for one that is only writing it out.
    pub(crate) fn check(&self, file: &Path, read_only: bool) -> Result<()> {
        for (other, record) in store::all_known(&self.root) {
            let folder = record.shared.iter().find(|it| file == it.join(VOLUME_FILE));
            let mut its = record.disks.iter().filter(|(its, _)| its == file);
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
