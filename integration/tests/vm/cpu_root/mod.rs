//! The root in the CPU's registers. Its kernel module is loaded in the lab alone.

mod frames;
mod guests;
mod kvm;
mod module;
mod neighbour;
mod outside;
mod vm;

pub use vm::stepping_guest;

use std::fs::File;

const DEVICE: &str = "/dev/cryptvmm-key";

fn open_device() -> File {
    File::open(DEVICE).unwrap()
}
