//! Why a VM did not start, or did not end as a guest should.

mod control;
mod snapshot;

use std::io;

use crate::arch::boot::BootError;
use crate::arch::kvm::KvmError;
use crate::config::ConfigError;
pub use control::ControlError;
pub use snapshot::{SnapshotError, VERSION};

/// An error of the VMM, never of the guest's own making.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The kernel, initrd or command line cannot be booted.
    #[error(transparent)]
    Boot(#[from] BootError),
    /// A disk cannot be used.
    #[error(transparent)]
    Disk(#[from] virtio_devices::block::DiskError),
    /// A disk that should be encrypted may not be.
    #[error(transparent)]
    UnusedKey(#[from] crate::disk::UnusedKey),
    /// A folder cannot be shared.
    #[error(transparent)]
    Share(#[from] virtio_devices::share::ShareError),
    /// A tap cannot be used.
    #[error(transparent)]
    Tap(#[from] virtio_devices::net::TapError),
    /// Ports cannot be published.
    #[error(transparent)]
    Publish(#[from] virtio_devices::net::PublishError),
    /// The vsock device cannot be made.
    #[error(transparent)]
    Vsock(#[from] virtio_devices::vsock::VsockError),
    /// The first metadata cannot be stored.
    #[error(transparent)]
    Metadata(#[from] mmds::Error),
    /// A snapshot cannot be loaded.
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    /// The API's or vsock's socket cannot be made.
    #[error(transparent)]
    Socket(#[from] ::control::SocketError),
    /// The host's recipients cannot be read.
    #[error(transparent)]
    Host(#[from] ::control::LifecycleError),
    /// KVM is not to be had.
    #[error(transparent)]
    Kvm(#[from] KvmError),
    /// The guest's RAM cannot be set up.
    #[error(transparent)]
    Memory(#[from] memory_backend::SetupError),
    /// The trace cannot be written.
    #[error("trace {}: {cause}", path.display())]
    Trace {
        /// The file.
        path: std::path::PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// KVM stopped a vCPU that cannot go on.
    #[error("vCPU {index} stopped: {reason}")]
    Vcpu {
        /// Which one.
        index: u8,
        /// What KVM said.
        reason: String,
    },
    /// One of the VMM's threads panicked.
    #[error("the {0} thread panicked")]
    Panic(String),
}

/// Names what a failed system call was for.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System {
            action,
            cause: cause.into(),
        })
    }
}
