//! Firecracker's metadata service: a JSON document that the host writes and the guest reads by HTTP.
//!
//! ```text
//!   guest's frames <──> Endpoint ──> connection ──> http ──> Store <── the host's API
//!                       ARP, IPv4    TCP            tokens   in sealed pages
//! ```
//!
//! Launchers put credentials in it. So the document, the key of the tokens and every request or
//! reply in progress rest in pages of the guest's [`Memory`](memory_backend::Memory) that the guest
//! has no address for, and are sealed, locked and wiped with the rest. Plaintext is on the heap only
//! within one call, and the program's allocator should wipe what is freed.
#![forbid(unsafe_code)]

mod connection;
mod document;
mod endpoint;
mod http;
mod store;
mod token;
mod wire;

use std::net::Ipv4Addr;

use memory_backend::AccessError;
use serde::{Deserialize, Serialize};

pub use document::Document;
pub use endpoint::Endpoint;
pub use store::Store;

/// Where guests look for the service, unless they are told otherwise.
pub const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// The most bytes that a store can be made for.
pub const MAX_LIMIT: usize = 16 << 20;

/// How the guest asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    /// With a plain `GET`.
    #[default]
    V1,
    /// With a token, which a `PUT` gives.
    V2,
}

/// Why the document was not read or changed. None quotes it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text is not JSON.
    #[error("the MMDS data is not JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// It would not fit.
    #[error("the MMDS data would take {len} bytes, and --mmds-size-limit is {limit}")]
    TooLarge {
        /// Its size, without white space.
        len: usize,
        /// The most that fits.
        limit: usize,
    },
    /// There is nothing to patch.
    #[error("MMDS has no data to patch: PUT /mmds comes first")]
    Empty,
    /// The memory is locked or wiped.
    #[error("MMDS is out of reach: {0}")]
    Memory(#[from] AccessError),
    /// The host refused memory or random bytes.
    #[error("MMDS lacks what it needs of the host: {0}")]
    Host(#[from] std::io::Error),
}
