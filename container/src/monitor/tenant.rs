//! A container, as the VM's process knows it.

use std::fs::{self, File};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use container_protocol::send;
use control::OnLock;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::Plan;
use crate::error::{Error, Result};
use crate::kept::{Claims, Drafts, Kept};
use crate::locks;
use crate::store::{Folder, MONITOR_LOCK};

/// Why a container no longer has its VM.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum Ending {
    #[error("the container's VM was stopped")]
    Stopped,
    /// Under a container that may have been running.
    #[error("the container's VM was wiped")]
    Wiped,
    #[error("{0}")]
    Failed(String),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(crate) struct Tenant {
    pub(super) plan: Plan,
    pub(super) folder: Folder,
    /// To its proxy, which sends the host name as the word to start, and closes it to stop.
    pub(super) link: UnixStream,
    pub(super) record_lock: OnLock,
    /// Why it could not be made.
    pub(super) failure: Mutex<Option<Ending>>,
    is_leaving: AtomicBool,
    is_answered: AtomicBool,
    disks: Mutex<Option<(Claims, Drafts)>>,
    lock: Mutex<Option<File>>,
}

impl Tenant {
    pub(crate) fn new(
        (plan, claims): (Plan, Claims),
        folder: Folder,
        link: UnixStream,
    ) -> Result<Self> {
        let has_recipients = !plan.vm.lock_to.is_empty();
        Ok(Self {
            record_lock: locks::recorder(&folder, plan.name.clone(), plan.disks(), has_recipients)?,
            lock: Mutex::new(Some(folder.hold(MONITOR_LOCK)?)),
            disks: Mutex::new(Some((claims, Drafts::default()))),
            failure: Mutex::default(),
            is_leaving: false.into(),
            is_answered: false.into(),
            plan,
            folder,
            link,
        })
    }

    pub(super) fn writes_to_a_disk(&self) -> bool {
        self.plan.kept.iter().any(|it| !it.read_only)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_leaving.load(SeqCst)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.is_answered.load(SeqCst)
    }

    /// Returns false if it has begun to leave before.
    pub(super) fn begin_to_leave(&self) -> bool {
        !self.is_leaving.swap(true, SeqCst)
    }

    pub(super) fn make_drafts(&self, kept: &[Kept]) -> Result<()> {
        let mut disks = self.disks.lock();
        let (_, drafts) = disks
            .as_mut()
            .ok_or_else(|| Error::Stopped(self.folder.id.clone()))?;
        Drafts::make(kept).map(|made| *drafts = made)
    }

    /// Gives the kubelet the container's termination message, if it has left one.
    pub(super) fn pass_on_last_words(&self) {
        if let Some((name, file)) = &self.plan.last_words {
            let words = self.folder.agent().last_words(name);
            let _ = words.and_then(|words| fs::write(file, words));
        }
    }

    /// Removes the drafts that were not finished, and lets others have its disks.
    pub(super) fn release_disks(&self) {
        if let Some((claims, drafts)) = self.disks.lock().take() {
            drop(drafts);
            drop(claims);
        }
    }

    /// Tells its proxy, once. Its own failure counts for more than a stop.
    pub(super) fn answer(&self, ending: &Ending) {
        if self.is_answered.swap(true, SeqCst) {
            return;
        }
        let _ = fs::remove_file(self.folder.link());
        let own = self.failure.lock().take();
        let ending = own
            .filter(|_| matches!(ending, Ending::Stopped))
            .unwrap_or(ending.clone());
        if send(&self.link, &Some(&ending)).is_err() && !matches!(ending, Ending::Stopped) {
            tracing::error!("{ending}");
        }
    }

    /// Lets its proxy end, and `delete` go on. At the VM's end that is left to the end of the process.
    pub(super) fn hang_up(&self) {
        *self.lock.lock() = None;
        let _ = self.link.shutdown(Shutdown::Both);
    }
}
