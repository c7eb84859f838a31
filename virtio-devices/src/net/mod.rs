//! The network device (5.1), on a tap or on passt.

mod backend;
mod device;
mod offload;
mod passt;
mod request;
mod stream;

pub use backend::{Tap, TapError};
pub use passt::{Publish, PublishError};
