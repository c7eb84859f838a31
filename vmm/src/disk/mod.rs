//! Disks: makes encrypted ones, looks after them, and opens any for a VM.

mod create;
mod draft;
mod error;
mod export;
mod grow;
mod info;
mod key;
mod open;
mod partitions;
mod pump;
mod rekey;
mod sealed;
mod slots;
pub(crate) mod stamp;
mod target;

pub use create::NewDisk;
pub(crate) use create::TokenSecret;
pub use draft::Canceller;
pub use error::CommandError;
pub use grow::{Growth, Lengthen};
pub use info::{Info, SlotInfo};
pub use key::UnusedKey;
pub(crate) use key::check_all_were_used;
pub(crate) use open::{Opened, check_restored, open, unlock};
pub use sealed::SealedKeys;
pub use target::Target;
