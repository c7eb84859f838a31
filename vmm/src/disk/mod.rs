//! Encrypted disks: makes them, and opens them for a VM.

mod create;
mod open;

pub use create::{CreateError, NewDisk};
pub(crate) use open::{Opened, open, unlock};
