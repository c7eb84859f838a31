//! One mapping that many threads use, such as a VM's RAM.

mod accessor;
pub(crate) mod advice;
pub(crate) mod config;
pub(crate) mod encrypted;
mod engine;
mod evictor;
mod gate;
#[cfg(feature = "test-hooks")]
pub mod hooks;
mod keeper;
mod lock;
pub(crate) mod mover;
mod pager;
mod pool;
pub(crate) mod recency;
pub(crate) mod save;
mod trace;
mod wipe;
