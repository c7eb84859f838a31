//! An OCI runtime that runs each container, or each pod, in a VM on encrypted RAM.
//!
//! ```text
//! engine ── create ─┬─ forks ──> monitor: the VM
//!                   │              │
//!                   └─ forks ──> proxy ── vsock ──> agent, in the guest ──> the container's processes
//! ```
//!
//! The *proxy* is the process that the engine knows: it has the streams, takes the signals and ends
//! with the container's status. It holds no key, so the engine may kill it. The *monitor* then wipes.
//! The containers of a pod have a proxy each, and one monitor between them.
//!
//! [`Runtime::create`] and [`Runtime::exec`] fork, so their caller must have only one thread.

// Each module uses only those that precede it here.
#[forbid(unsafe_code)]
mod error;

mod sys;

#[forbid(unsafe_code)]
mod words;

#[forbid(unsafe_code)]
mod log;

#[forbid(unsafe_code)]
mod cgroup;

#[forbid(unsafe_code)]
mod agent;

#[forbid(unsafe_code)]
mod store;

#[forbid(unsafe_code)]
mod kept;

#[forbid(unsafe_code)]
mod locks;

#[forbid(unsafe_code)]
mod hooks;

#[forbid(unsafe_code)]
mod served;

#[forbid(unsafe_code)]
mod config;

#[forbid(unsafe_code)]
mod monitor;

#[forbid(unsafe_code)]
mod pods;

#[forbid(unsafe_code)]
mod proxy;

#[forbid(unsafe_code)]
mod runtime;

#[forbid(unsafe_code)]
mod files;

#[forbid(unsafe_code)]
pub mod shim;

pub use config::{Changes, features, parse_signal};
pub use container_protocol::{Errand, Listed, Usage};
pub use error::Error;
pub use files::Target;
pub use kept::{LAYER_FILE, VOLUME_FILE};
pub use locks::LockRecord;
pub use log::{Log, LogFormat};
pub use runtime::{Handover, Runtime, api_socket_of};
pub use served::ServedDisk;
pub use store::{State, Status};
pub use words::in_annotations;

/// The version of the runtime specification that is followed.
pub const OCI_VERSION: &str = store::OCI_VERSION;
