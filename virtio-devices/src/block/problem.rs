//! Why a file cannot be a disk.

use std::io;

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is neither a file nor a block device")]
    NotADisk,
    #[error("it is read-only. Add \",ro\" after its name, or make it writable.")]
    ReadOnly,
    #[error(
        "it is in use by another VM or program, or mounted. A disk can be shared only if all use \",ro\"."
    )]
    InUse,
    #[error(
        "it is in use by /dev/{0}. Unmount or close what is on that, and detach it: losetup -d /dev/{0}"
    )]
    Looped(String),
    #[error(
        "it is a {0} image, and only raw ones are supported. \
         Convert it: qemu-img convert -O raw FILE FILE.raw"
    )]
    Format(&'static str),
    #[error("it is not the encrypted disk that was at this path when the VM was restored")]
    Replaced,
    #[error("it is not encrypted, and so cannot take the place of a disk that is")]
    NotEncrypted,
}
