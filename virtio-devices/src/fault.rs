//! What stops a device.

use memory_backend::AccessError;

/// Why a device stops until its driver resets it. The VM goes on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the guest's driver made {0}")]
    Driver(&'static str),
    #[error(transparent)]
    Memory(#[from] AccessError),
    #[error("the host refused a system call: {0}")]
    Host(#[from] rustix::io::Errno),
}

impl From<virtio_queue::Error> for Fault {
    /// Drops the detail, which could quote the guest's memory.
    fn from(_: virtio_queue::Error) -> Self {
        Self::Driver("a corrupt ring")
    }
}
