//! Why a command on a disk has failed.

use std::io;
use std::path::PathBuf;

use control::WrapError;
use virtio_devices::block::DiskError;

/// Why a command on a disk has failed.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// The settings make no sense.
    #[error("{0}")]
    Usage(&'static str),
    /// A recipient is not one.
    #[error("--to: {0}")]
    Recipient(#[from] WrapError),
    /// The image cannot be read.
    #[error(transparent)]
    From(#[from] DiskError),
    /// It would be encrypted twice, and a guest would take the result for a blank disk.
    #[error(
        "{} is encrypted already, and --from takes a plain image. `cryptvmm disk export` gives one, and \
         so does cryptsetup, as a /dev/mapper device.",
        .0.display()
    )]
    FromLuks(PathBuf),
    /// It could change in the middle of the copy.
    #[error("{} is mounted or in use, so a copy would be torn. Unmount it first.", .0.display())]
    FromBusy(PathBuf),
    /// The image would be cut short.
    #[error("--size is smaller than the image, which has {0} bytes")]
    TooSmall(u64),
    /// Nothing is ever overwritten.
    #[error("{} exists. Remove it, or choose another name.", .0.display())]
    Exists(PathBuf),
    /// The disk cannot be written.
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    /// The command does not fit this disk. Nothing has been changed.
    #[error("disk {}: {}", .0.display(), .1)]
    Refused(PathBuf, String),
    /// There is no sealed memory for the key.
    #[error(transparent)]
    Memory(#[from] memory_backend::SetupError),
    /// That memory has failed.
    #[error(transparent)]
    Access(#[from] memory_backend::AccessError),
    /// It was asked to stop.
    #[error("a signal or a wipe ended the command. No unfinished file is left.")]
    Cancelled,
    /// Its header cannot be made.
    #[error(transparent)]
    Header(#[from] luks::Error),
}
