//! Pauses, saves, locks and ends a VM. A [`Controller`] asks, and the [`Supervisor`] acts.

mod controller;
mod restart;
mod supervisor;

pub use controller::Controller;
pub(crate) use restart::PowerOnState;
pub use supervisor::OnLock;
pub(crate) use supervisor::Supervisor;
