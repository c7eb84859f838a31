//! The block device (5.2), on a raw image or a host block device.

mod backend;
mod device;
mod drive;
mod request;

pub use backend::{Disk, DiskError};
pub use drive::{Cache, Drive, DriveOptions};

/// The unit of the guest's requests.
const SECTOR: u64 = 512;
