//! Virtio devices that decrypt payloads at their boundary.
//!
//! Rings are read through the guest's mapping, as a vCPU reads them. Payloads go through
//! [`memory_backend::Buffer`]s, so I/O to a Crypt page does not bring it into Clear. Section
//! numbers in comments are those of the virtio 1.2 specification.
//!
//! Each device has a folder with the same files: `backend` (the host's side), `device` (what the
//! guest sees) and `request` (one descriptor chain).

#[forbid(unsafe_code)]
pub mod balloon;
#[forbid(unsafe_code)]
pub mod block;
#[forbid(unsafe_code)]
mod chain;
#[forbid(unsafe_code)]
mod counters;
#[forbid(unsafe_code)]
mod device;
#[forbid(unsafe_code)]
mod entropy;
#[forbid(unsafe_code)]
mod fault;
#[forbid(unsafe_code)]
mod limiter;
#[forbid(unsafe_code)]
mod link;
#[forbid(unsafe_code)]
mod mmio;
#[forbid(unsafe_code)]
pub mod net;
#[forbid(unsafe_code)]
mod persist;
#[forbid(unsafe_code)]
mod queue;
#[forbid(unsafe_code)]
mod ram;
#[forbid(unsafe_code)]
pub mod share;
#[forbid(unsafe_code)]
mod shared;
#[forbid(unsafe_code)]
mod snapshot;
mod sys;
#[forbid(unsafe_code)]
pub mod vsock;
#[forbid(unsafe_code)]
mod worker;

pub use counters::Counters;
pub use device::{Device, Place};
pub use limiter::{Bucket, RateLimiter};
pub use mmio::{MmioTransport, QUEUE_NOTIFY_OFFSET};
pub use persist::{Frozen, MAX_STATE_BYTES};
pub use ram::GuestRam;
pub use sys::Region;
pub use worker::Worker;
