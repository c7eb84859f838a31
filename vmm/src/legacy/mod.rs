//! The PC devices that are left: a 16550 serial port.

mod output;
mod serial;

pub use serial::Console;
pub(crate) use serial::MAX_STATE_BYTES;
