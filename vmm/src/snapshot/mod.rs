//! Snapshots of the whole machine. The memory writes the file, and encrypts our state into it.

pub(crate) mod backup;
mod chips;
mod description;
pub(crate) mod files;
pub(crate) mod state;

use std::io;
use std::path::Path;

use memory_backend::{Restore, Secret, Snapshot, scrubbed_deeply};

use crate::config::VmConfig;
pub use crate::error::{SnapshotError, VERSION};
pub use backup::Backup;
pub(crate) use chips::Chips;
pub use files::version_of;
use state::State;

/// A snapshot that has been opened, for [`Vm::restore`](crate::Vm::restore).
pub struct SavedVm {
    /// Whether the guest runs at once. If not, it starts paused, and locks its drives only at
    /// the resume.
    pub resume: bool,
    /// Whether kvmclock moves on by the time since the snapshot was made.
    pub advance_clock: bool,
    config: VmConfig,
    pub(crate) memory: Restore,
    /// Of the guest's RAM, and what follows it.
    pub(crate) size: usize,
    pub(crate) state: Secret,
}

impl SavedVm {
    /// Checks the files and decrypts the state. `unwrap` gets an armoured age file, and gives the
    /// key in it, as [`control::Identity::unwrap`] does.
    pub fn open(
        snapshot_path: &Path,
        mem_file_path: &Path,
        unwrap: impl FnOnce(&str) -> Result<Secret, control::Failure>,
    ) -> Result<Self, SnapshotError> {
        if let newer @ 2.. = version_of(snapshot_path)? {
            return Err(SnapshotError::Version(newer));
        }
        Self::open_one_file(mem_file_path, unwrap)
    }

    /// The same, with only the memory file, which has everything.
    pub fn open_one_file(
        mem_file_path: &Path,
        unwrap: impl FnOnce(&str) -> Result<Secret, control::Failure>,
    ) -> Result<Self, SnapshotError> {
        let unusable = |error| files::at(mem_file_path)(io::Error::other(error));
        let snapshot = Snapshot::open(files::open(mem_file_path)?).map_err(unusable)?;
        let size = snapshot.size();
        let (memory, state) = scrubbed_deeply(|| {
            let key = unwrap(&String::from_utf8_lossy(snapshot.wrapped_key()));
            (snapshot.unseal(&key.map_err(SnapshotError::Key)?)).map_err(unusable)
        })?;
        let config = State::parse(&state)?.config;
        if config.memory > size {
            return Err(SnapshotError::OtherMachine);
        }
        Ok(Self {
            resume: false,
            advance_clock: false,
            config,
            memory,
            size,
            state,
        })
    }

    /// The machine that was saved, with the default settings for Clear and keys. Its paths and
    /// taps may be changed, but not its memory, its vCPUs or which devices it has.
    pub fn config(&self) -> VmConfig {
        self.config.clone()
    }
}
