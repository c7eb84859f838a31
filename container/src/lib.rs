//! An OCI runtime that runs each container in a VM on encrypted RAM.
//!
//! ```text
//! engine ── create ──> proxy ── forks ──> monitor: the VM
//!                        │                   │
//!                        └── vsock ──> agent, in the guest ──> the container's processes
//! ```
//!
//! The *proxy* is the process that the engine knows: it has the streams, takes the signals and ends
//! with the container's status. It holds no key, so the engine may kill it. The *monitor* then wipes.
//!
//! [`Runtime::create`] and [`Runtime::exec`] fork, so their caller must have only one thread.

// Each module uses only those that precede it here.
#[forbid(unsafe_code)]
mod error;

mod sys;

#[forbid(unsafe_code)]
mod log;

#[forbid(unsafe_code)]
mod store;

#[forbid(unsafe_code)]
mod hooks;

#[forbid(unsafe_code)]
mod served;

#[forbid(unsafe_code)]
mod config;

#[forbid(unsafe_code)]
mod monitor;

#[forbid(unsafe_code)]
mod proxy;

#[forbid(unsafe_code)]
mod runtime;

pub use config::{Changes, features, parse_signal};
pub use container_protocol::Listed;
pub use error::Error;
pub use log::{Log, LogFormat};
pub use runtime::{Handover, Runtime};
pub use served::ServedDisk;
pub use store::{State, Status, api_socket_of};

/// The version of the runtime specification that is followed.
pub const OCI_VERSION: &str = store::OCI_VERSION;
