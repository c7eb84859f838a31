//! Disks: makes encrypted ones, and opens any for a VM.

mod add_key;
mod create;
mod draft;
mod error;
mod key;
mod open;
mod partitions;
pub(crate) mod stamp;

pub use add_key::add_key;
pub use create::NewDisk;
pub use draft::Canceller;
pub use error::CreateError;
pub use key::UnusedKey;
pub(crate) use key::{KeyFile, check_all_were_used};
pub(crate) use open::{Opened, check_restored, open, unlock};
