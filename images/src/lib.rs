//! Guests that are made from Debian's packages, and their cache.
//!
//! Packages are downloaded and unpacked, never installed, so none of this needs root. The modules
//! that are public are the parts from which the lab makes its host.

pub mod apt;
pub mod cache;
mod container_guest;
mod error;
mod guest;
mod host_guest;
pub mod initramfs;
pub mod kernel;
pub mod linked;
mod linux;
pub mod modules;
mod on_demand;
mod pattern_guest;
mod pattern_program;
mod quote;
mod sys;
pub mod tool;

pub use cache::Image;
pub use container_guest::{container_guest, guest_for_the_engines};
pub use error::{At, Error};
pub use guest::{GUEST_ADDRESS, HOST_ADDRESS, demo_guest};
pub use host_guest::HOST_GUEST;
pub use linux::Linux;
pub use pattern_guest::{PatternGuest, elf_kernel};
pub use quote::shell_quote;
