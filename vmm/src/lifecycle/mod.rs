//! Pauses, saves, locks and ends a VM. A [`Controller`] asks, and the [`Supervisor`] acts.

mod controller;
mod supervisor;

pub use controller::Controller;
pub(crate) use supervisor::Supervisor;
