//! Virtio devices that decrypt payloads at their boundary.
//!
//! Rings are read through the guest's mapping, as a vCPU reads them. Payloads go through
//! [`memory_backend::Buffer`]s, so I/O to a Crypt page does not bring it into Clear. Section
//! numbers in comments are those of the virtio 1.2 specification.
//!
//! Each device has a folder with the same files: `backend` (the host's side), `device` (what the
//! guest sees) and `request` (one descriptor chain).

pub mod balloon;
pub mod block;
mod chain;
mod counters;
mod device;
mod entropy;
mod limiter;
mod link;
mod mmio;
pub mod net;
mod persist;
mod queue;
mod ram;
mod snapshot;
pub mod vsock;
mod worker;

pub use counters::Counters;
pub use device::Device;
pub use limiter::{Bucket, RateLimiter};
pub use mmio::{MmioTransport, QUEUE_NOTIFY_OFFSET};
pub use persist::{Frozen, MAX_STATE_BYTES};
pub use ram::{GuestRam, Region};
pub use worker::Worker;
