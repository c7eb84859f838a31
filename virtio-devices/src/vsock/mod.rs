//! The socket device (5.10), for streams, on Unix sockets in Firecracker's manner.
//!
//! A host program connects to the device's socket, writes `CONNECT <port>\n`, and reads
//! `OK <port>\n`. A guest that connects to a port of the host reaches `<path>_<port>`.
//!
//! No payload rests in this process. Bytes for the guest stay in their socket until they are in its
//! memory, and bytes for a slow host program wait in the kernel's pipes.

mod backend;
mod backlog;
mod connection;
mod device;
mod request;
mod switch;

pub use backend::{VsockError, check_cid};
