//! The x86-64 machine as firmware would leave it: the kernel in RAM, its tables and its registers.

mod acpi;
pub(crate) mod boot;
pub(crate) mod generation;
pub mod kvm;
mod mp_table;
pub(crate) mod msr;
pub(crate) mod registers;
