//! The PC devices that are left: a 16550 serial port and a keyboard.

mod keyboard;
mod output;
mod serial;

pub(crate) use keyboard::Keyboard;
pub use serial::Console;
pub(crate) use serial::MAX_STATE_BYTES;
