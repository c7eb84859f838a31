//! Why a request to a running VM was refused.

use memory_backend::ActionError;

use super::snapshot::SnapshotError;

/// Why a request to a VM was refused. The VM is as it was.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// There is no Clear to act on.
    #[error("there is no Clear: this VM runs with --encryption off")]
    NotEncrypted,
    /// There is none yet.
    #[error("there is no Clear before the microVM is started")]
    NotStarted,
    /// Only an unlock can go on.
    #[error("the VM is locked. `cryptvmm ctl unlock` resumes it.")]
    Locked,
    /// The guest would not notice.
    #[error("the VM is paused. PATCH /vm with {{\"state\": \"Resumed\"}} resumes it.")]
    Paused,
    /// There is no guest just now.
    #[error("the VM is restarting. Try again in a moment.")]
    Restarting,
    /// A disk's file cannot be made longer.
    #[error("the VM that has it cannot make it longer: {0}")]
    Lengthen(std::io::Error),
    /// No snapshot was made.
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    /// A restored VM cannot have one of its disks.
    #[error(
        "the VM stays paused until it can have its drives, or PATCH /drives/ID gives it others: {0}"
    )]
    Disk(#[from] virtio_devices::block::DiskError),
    /// A lock or a wipe is in force, and has left what zeros must not take the place of.
    #[error(
        "the keys and Clear are gone, but a write to the plain disk {} is stuck. Up to 64 KiB of it \
         stay in RAM until that disk takes them.",
        .0.display()
    )]
    StuckWrite(std::path::PathBuf),
    /// A disk or a folder cannot be put into a bay, for this reason.
    #[error("{0}")]
    Plug(String),
    /// The memory refused.
    #[error(transparent)]
    Memory(#[from] ActionError),
    /// It is too late.
    #[error("the VM has ended")]
    Ended,
}
