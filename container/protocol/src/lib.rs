//! What the OCI runtime and its agent in the guest share: their messages, and a little netlink.
//!
//! ```text
//! agent ── connects to the host ──> VM's process    Container, then Stop
//! proxy ── connects to the guest ─> agent           one Request, on each connection:
//!     Run      Started, then Controls one way and Exited the other
//!     Attach   the raw bytes of one of that process's streams
//!     List     the processes
//! ```
//!
//! Each stream has a connection of its own, so one that is full holds up neither another nor a signal.
#![forbid(unsafe_code)]

mod frame;
mod messages;
pub mod netlink;

pub use frame::{receive, send};
pub use messages::*;

/// The vsock port of either side.
pub const PORT: u32 = 1024;
/// The folder of the served disk that has the image.
pub const ROOT: &str = "root";
