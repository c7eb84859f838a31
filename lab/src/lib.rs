//! An emulated KVM host, made from Debian's packages.
//!
//! QEMU's software emulation has AMD SVM with nested paging, and Linux's own `kvm_amd` runs inside
//! it. Bochs does the same for Intel. So a [`Lab`] gives real KVM on any x86-64 machine, slowly. It
//! sees the outer file system read-only, but for one folder.
//!
//! Packages are downloaded and unpacked into a cache, never installed, so none of this needs root.

mod bochs;
mod bochs_ram;
mod container_images;
mod debian;
mod emulator;
mod engines;
mod error;
mod host;
mod image_request;
mod inside;
mod job;
mod key_module;
mod kubernetes;
mod monitor;
mod program;
mod qemu;
mod session;
mod settings;
mod swtpm;

pub use container_images::container_images;
pub use debian::DebianHost;
pub use engines::{ENGINE_MODULES, engines};
pub use error::Error;
pub use host::image as host_image;
pub use image_request::request_image;
pub use inside::{Cgroup, compact_memory, make_writable, wait_for_the_key_module};
pub use key_module::KeyModule;
pub use kubernetes::kubernetes;
pub use monitor::debug_registers;
pub use program::{nginx, postgres, sshd};
pub use settings::{Clock, Cpu, Lab, Ports};
pub use swtpm::Swtpm;
