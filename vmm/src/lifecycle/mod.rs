//! Pauses, saves, locks and ends a VM. A [`Controller`] asks, and the [`Supervisor`] acts.

mod backup;
mod controller;
mod machine;
mod power;
mod restart;
mod supervisor;

pub use controller::Controller;
pub(crate) use machine::Machine;
pub(crate) use power::PowerOnState;
pub(crate) use supervisor::Supervisor;
