//! What the OCI runtime and its agent in the guest share: their messages, a little netlink, a
//! relay for names, and a comparison of files.
//!
//! ```text
//! agent ── connects to the host ──> VM's process    Machine, then Halt
//! host ─── connects to the guest ─> agent           a container's id and a Request, on each connection:
//!     Prepare, Make, Remove    from the VM's process, with an Answer each
//!     Run      Started, then Controls one way and Exited the other
//!     Attach   the raw bytes of one of that process's streams
//!     List     the processes
//!     Freeze   an Answer
//!     Errand   an archive one way, Pieces the other, and then an Answer
//! ```
//!
//! Each stream has a connection of its own, so one that is full holds up neither another nor a signal.
#![forbid(unsafe_code)]

mod compare;
mod frame;
mod messages;
pub mod netlink;
mod pieces;
pub mod relay;
mod tables;

pub use compare::have_same_content;
pub use frame::{receive, send};
pub use messages::*;
pub use pieces::{Pieces, copy_pieces};
pub use tables::{Indexes, Tables};

/// The vsock port of either side.
pub const PORT: u32 = 1024;
/// The folder of the served disk that has the image.
pub const ROOT: &str = "root";
/// The folder of the VM's first disk that has the modules which the guest loads when it needs them.
pub const ON_DEMAND: &str = "on-demand";
/// The index of the loopback interface, in any network namespace.
pub const LOOPBACK: u32 = 1;

/// The tag of the file system that has the shared folders, when it is in this bay.
pub fn tag_of_share(bay: Bay) -> String {
    format!("shared{bay}")
}
