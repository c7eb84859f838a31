//! Why a snapshot was refused.

use std::io;
use std::path::PathBuf;

/// The version of the format that is written, and the newest that is read.
pub const VERSION: u32 = 1;

/// Why a snapshot cannot be made or loaded.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    /// Nobody could load it.
    #[error(
        "a snapshot needs an age recipient to be encrypted to, and this VM was started without \
         one. Run `cryptvmm setup`, or give it --lock-to, CRYPTVMM_LOCK_TO or cryptvmm.lock_to= in boot_args."
    )]
    NoRecipient,
    /// A restored guest would miss what it had on that disk.
    #[error(
        "a snapshot would lack this VM's scratch disk, which dies with it. Use `cryptvmm ctl backup`."
    )]
    Scratch,
    /// A restored guest would miss its image, and what is in its bays.
    #[error("a container's VM cannot be saved. Back up its volumes.")]
    Container,
    /// One at a time.
    #[error("a backup of this VM is being made")]
    BackingUp,
    /// The saved guest would corrupt its disks.
    #[error(
        "the backup {} has been restored before, and its disks have been written since. Restore another copy of \
         it, or boot those disks afresh with --disk.",
        .0.display()
    )]
    UsedBackup(PathBuf),
    /// A restored guest would count on files that this process has open.
    #[error("a VM with a shared folder cannot be saved, since its open files are the host's")]
    Share,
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
    /// A file or a backup's folder cannot be used.
    #[error("cannot use {}: {}", .0.display(), .1)]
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
    Key(control::Failure),
    /// The state is authentic, but makes no sense.
    #[error("the machine's state in the snapshot is malformed: {0}")]
    State(io::Error),
    /// The VM that it is loaded into is of another shape.
    #[error("the snapshot is of a VM with other memory, vCPUs or devices")]
    OtherMachine,
    /// There is metadata, and no place for it.
    #[error("the snapshot is of a VM with no room for MMDS")]
    NoMmds,
}
