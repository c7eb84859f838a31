//! The block device (5.2), on a raw image or a host block device.

mod backend;
mod batch;
mod claim;
mod copying;
mod device;
mod drive;
mod encryption;
mod growth;
mod image;
mod problem;
mod request;
mod staging;

pub use backend::{Disk, DiskError, Source};
pub use copying::DiskCopy;
pub use drive::{Cache, Drive, DriveOptions};
pub use encryption::Encryption;
pub use growth::{GROWING_CAPACITY, GROWTH_STEP};
pub use image::Staging;

/// The unit of the guest's requests.
const SECTOR: u64 = 512;
