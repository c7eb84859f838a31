//! The cryptvmm machine: a small x86-64 KVM guest on encrypted RAM.
//!
//! ```no_run
//! let mut config = vmm::VmConfig::new("bzImage");
//! config.initrd = Some("initrd".into());
//! let vm = vmm::Vm::new(&config, vmm::Host::default())?;
//! println!("{}", vm.run()?);
//! # Ok::<(), vmm::Error>(())
//! ```

#[forbid(unsafe_code)]
pub mod api;
#[forbid(unsafe_code)]
mod arch;
#[forbid(unsafe_code)]
mod config;
#[forbid(unsafe_code)]
mod devices;
#[forbid(unsafe_code)]
pub mod disk;
#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
mod event;
#[forbid(unsafe_code)]
mod layout;
#[forbid(unsafe_code)]
mod legacy;
#[forbid(unsafe_code)]
mod lifecycle;
#[forbid(unsafe_code)]
mod memory;
#[forbid(unsafe_code)]
mod parts;
#[forbid(unsafe_code)]
mod sandbox;
#[forbid(unsafe_code)]
pub mod snapshot;
mod sys;
#[forbid(unsafe_code)]
mod vcpu;
#[forbid(unsafe_code)]
mod vm;

pub use arch::boot::BootError;
#[cfg(feature = "fuzzing")]
pub use arch::boot::fuzz_load;
pub use arch::kvm;
pub use config::settings::{self, OnPanic, OnReboot};
pub use config::{
    BalloonConfig, CacheType, ClearSize, ConfigError, Dialect, DiskConfig, DiskKeys, EntropyConfig,
    MAX_CPUS, Mac, MmdsConfig, NetConfig, NotACid, Plug, RateLimits, ShareConfig, SizeError,
    TokenBucket, UnwrapError, VmConfig, VsockConfig, parse_pages, parse_range, parse_size,
    validate_periods,
};
pub use error::{ControlError, Error};
pub use event::{Exit, Stopper};
pub use legacy::Console;
pub use lifecycle::Controller;
pub use mmds::{Document as Metadata, Version as MmdsVersion};
pub use virtio_devices::block::Source as DiskSource;
pub use virtio_devices::net::Publish;
pub use virtio_devices::share::Export;
pub use vm::{Host, Vm};
