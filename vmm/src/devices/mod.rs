//! Connects the devices to the host and to the vCPUs.

mod bays;
mod boot_timer;
mod bus;
mod drives;
mod panic;
mod virtio;
pub(crate) mod wiring;

pub(crate) use bays::Bays;
pub(crate) use boot_timer::BootTimer;
pub(crate) use bus::{Bus, Effect};
pub(crate) use drives::DriveHandle;
pub(crate) use panic::PanicWatch;
pub(crate) use virtio::{Devices, Handles, Label, PAGES_PER_MIB, set_limits};
