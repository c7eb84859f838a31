//! The memory balloon (5.5). Pages that the guest puts in it, or reports as free, are discarded:
//! they lose their frames and their ciphertext, and a section's key goes with its last page.

mod backend;
mod device;
mod request;

pub use backend::{Balloon, BalloonError, Discard, Options};

// The configuration space (5.5.4).
const TARGET: usize = 0;
const ACTUAL: usize = 4;
const POISON: usize = 12;
