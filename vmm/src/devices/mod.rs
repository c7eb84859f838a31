//! Connects the devices to the host and to the vCPUs.

mod boot_timer;
mod bus;
mod virtio;

pub(crate) use boot_timer::BootTimer;
pub(crate) use bus::Bus;
pub(crate) use virtio::{Devices, Handles, Label, PAGES_PER_MIB, set_limits};
