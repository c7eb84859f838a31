//! Snapshots of the whole machine. The memory writes the file, and encrypts our state into it.

mod chips;
pub(crate) mod files;
pub(crate) mod state;

use std::io;
use std::path::{Path, PathBuf};

use memory_backend::{Restore, Secret, Snapshot, scrubbed_deeply};

use crate::VmConfig;
pub use files::version_of;
use state::State;

/// The version of the format that is written, and the newest that is read.
pub const VERSION: u32 = 1;

/// Why a snapshot cannot be made or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// Nobody could load it.
    #[error(
        "a snapshot needs an age recipient to be encrypted to, and this VM was started without \
         one. Give it --lock-to, CRYPTVMM_LOCK_TO or cryptvmm.lock_to= in boot_args."
    )]
    NoRecipient,
    /// passt's side of the network cannot be saved.
    #[error("a VM with --publish cannot be saved. Give it a tap instead.")]
    Published,
    /// There is no ciphertext to save, or no place for it.
    #[error("snapshots are never plaintext, so there are none with --encryption off")]
    NotEncrypted,
    /// The guest runs.
    #[error("a snapshot needs a paused VM: first PATCH /vm with {{\"state\": \"Paused\"}}")]
    NotPaused,
    /// A vCPU or a device is stuck.
    #[error("{0} has not finished its I/O, so the VM's state cannot be saved yet")]
    Busy(&'static str),
    /// One would overwrite the other.
    #[error("snapshot_path and mem_file_path are the same file")]
    SamePath,
    /// A file cannot be used.
    #[error("snapshot file {}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    /// The memory file cannot be written.
    #[error("cannot save the snapshot: {0}")]
    Save(io::Error),
    /// The format is of a later cryptvmm.
    #[error(
        "the snapshot's format has version {0}, and this cryptvmm reads up to version {VERSION}. \
         Load it with a newer one."
    )]
    Version(u32),
    /// Its key cannot be had.
    #[error("cannot unwrap the snapshot's key: {0}")]
    Key(String),
    /// The state is authentic, but makes no sense.
    #[error("the machine's state in the snapshot is malformed: {0}")]
    State(io::Error),
    /// The VM that it is loaded into is of another shape.
    #[error("the snapshot is of a VM with other memory, vCPUs or devices")]
    OtherMachine,
}

/// A snapshot that has been opened, for [`Vm::restore`](crate::Vm::restore).
pub struct SavedVm {
    /// Whether the guest runs at once. If not, it starts paused.
    pub resume: bool,
    /// Whether kvmclock moves on by the time since the snapshot was made.
    pub advance_clock: bool,
    config: VmConfig,
    pub(crate) memory: Restore,
    pub(crate) state: Secret,
}

impl SavedVm {
    /// Checks the files and decrypts the state. `unwrap` gets an armoured age file, and gives the
    /// key in it, as [`control::Identity::unwrap`] does.
    pub fn open(
        snapshot_path: &Path,
        mem_file_path: &Path,
        unwrap: impl FnOnce(&str) -> Result<Vec<u8>, String>,
    ) -> Result<Self, SnapshotError> {
        if let newer @ 2.. = version_of(snapshot_path)? {
            return Err(SnapshotError::Version(newer));
        }
        let unusable = |error| files::at(mem_file_path)(io::Error::other(error));
        let snapshot = Snapshot::open(files::open(mem_file_path)?).map_err(unusable)?;
        let size = snapshot.size();
        let (memory, state) = scrubbed_deeply(|| {
            let key = unwrap(&String::from_utf8_lossy(snapshot.wrapped_key()));
            (snapshot.unseal(&key.map_err(SnapshotError::Key)?)).map_err(unusable)
        })?;
        let config = State::parse(&state)?.config;
        if config.memory != size {
            return Err(SnapshotError::OtherMachine);
        }
        Ok(Self {
            resume: false,
            advance_clock: false,
            config,
            memory,
            state,
        })
    }

    /// The machine that was saved, with the default settings for Clear and keys. Its paths and
    /// taps may be changed, but not its memory, its vCPUs or which devices it has.
    pub fn config(&self) -> VmConfig {
        self.config.clone()
    }
}
