//! The network device (5.1), on a tap or on passt.

mod backend;
mod device;
mod offload;
mod passt;
mod request;
mod stream;

pub use backend::{Tap, TapError};
pub use passt::{Publish, PublishError};

/// The size of a `virtio_net_hdr`.
const HEADER: usize = 12;
/// The largest MTU, with an Ethernet header and a VLAN tag.
const MAX_PACKET: usize = HEADER + 65_535 + 18;
