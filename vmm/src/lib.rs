//! The cryptvmm machine: a small x86-64 KVM guest on encrypted RAM.
//!
//! ```no_run
//! let mut config = vmm::VmConfig::new("bzImage");
//! config.initrd = Some("initrd".into());
//! let vm = vmm::Vm::new(&config, vmm::Host::default())?;
//! println!("{}", vm.run()?);
//! # Ok::<(), vmm::Error>(())
//! ```

mod acpi;
pub mod api;
mod boot;
mod bus;
mod config;
mod controller;
mod devices;
mod error;
mod exit;
mod generation;
pub mod kvm;
mod layout;
mod legacy;
mod machine;
mod mp_table;
mod ram;
mod sandbox;
mod size;
mod sizer;
pub mod snapshot;
mod supervisor;
mod thrash;
mod trace;
mod vcpu;

pub use boot::BootError;
#[cfg(feature = "fuzzing")]
pub use boot::fuzz_load;
pub use config::{
    BalloonConfig, CacheType, ConfigError, Dialect, DiskConfig, EntropyConfig, MAX_CPUS, Mac,
    NetConfig, RateLimits, TokenBucket, VmConfig, VsockConfig,
};
pub use controller::{ControlError, ControlError as LockError, Controller};
pub use error::Error;
pub use exit::{Exit, Stopper};
pub use legacy::Console;
pub use machine::{Host, Vm};
pub use size::{ClearSize, SizeError, parse_pages, parse_size};
pub use virtio_devices::net::Publish;
