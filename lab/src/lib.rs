//! An emulated KVM host, and a demo guest, both made from Debian's packages.
//!
//! QEMU's software emulation has AMD SVM with nested paging, and Linux's own `kvm_amd` runs inside
//! it. Bochs does the same for Intel. So a [`Lab`] gives real KVM on any x86-64 machine, slowly. It
//! sees the outer file system read-only, but for one folder.
//!
//! Packages are downloaded and unpacked into a cache, never installed, so none of this needs root.

mod apt;
mod bochs;
mod cache;
mod container_guest;
mod container_images;
mod emulator;
mod engines;
mod error;
mod guest;
mod host;
mod image_request;
mod initramfs;
mod inside;
mod job;
mod kernel;
mod key_module;
mod linked;
mod linux;
mod modules;
mod monitor;
mod pattern_guest;
mod pattern_program;
mod program;
mod qemu;
mod session;
mod swtpm;
mod tool;

pub use cache::Image;
pub use container_guest::container_guest;
pub use container_images::container_images;
pub use engines::{ENGINE_MODULES, engines};
pub use error::Error;
pub use guest::{GUEST_ADDRESS, HOST_ADDRESS, demo_guest};
pub use host::image as host_image;
pub use image_request::request_image;
pub use inside::{Cgroup, compact_memory, wait_for_the_key_module};
pub use job::{Clock, Cpu, Lab, shell_quote};
pub use kernel::Kernel;
pub use key_module::KeyModule;
pub use linux::Linux;
pub use monitor::debug_registers;
pub use pattern_guest::{PatternGuest, elf_kernel};
pub use program::{nginx, postgres, sshd};
pub use swtpm::Swtpm;
