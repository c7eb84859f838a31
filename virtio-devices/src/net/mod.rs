//! The network device (5.1), on a tap.

mod backend;
mod device;
mod offload;
mod request;

pub use backend::{Tap, TapError};
