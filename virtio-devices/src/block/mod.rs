//! The block device (5.2), on a raw image or a host block device.

mod backend;
mod device;
mod request;

pub use backend::{Disk, DiskError};

/// The unit of the guest's requests.
const SECTOR: u64 = 512;
