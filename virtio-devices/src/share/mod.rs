//! The file system device (5.11), which shows the guest folders and files of the host.
//!
//! `fuse-backend-rs` speaks FUSE and makes the system calls. It trusts its client, so `guard` sees
//! each request first, and the VMM confines the thread to the same places with Landlock.

mod backend;
mod device;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;
mod guard;
mod message;
mod request;
mod session;

pub use backend::{Export, Share, ShareError};
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_share;
