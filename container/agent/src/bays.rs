//! Binds the driver to the devices that the host puts in while the guest runs, and unbinds it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use container_protocol::Bay;

const DRIVER: &str = "/sys/bus/platform/drivers/virtio-mmio";

/// Linux numbers them in the firmware's order.
fn name(bay: Bay) -> String {
    format!("LNRO0005:{bay:02x}")
}

/// It exists while the driver is bound.
fn folder(bay: Bay) -> PathBuf {
    Path::new(DRIVER).join(name(bay))
}

/// The boot may have found it already, or another container may have it.
pub fn take_up(bay: Bay) -> io::Result<()> {
    match folder(bay).exists() {
        true => Ok(()),
        false => fs::write(format!("{DRIVER}/bind"), name(bay)),
    }
}

pub fn let_go(bay: Bay) -> io::Result<()> {
    match folder(bay).exists() {
        true => fs::write(format!("{DRIVER}/unbind"), name(bay)),
        false => Ok(()),
    }
}

/// Its name under `/dev`.
pub fn disk_in(bay: Bay) -> io::Result<String> {
    let entries = fs::read_dir(folder(bay))?.flatten();
    let mut disks = entries
        .flat_map(|it| fs::read_dir(it.path().join("block")))
        .flatten();
    let disk = disks.next().ok_or(io::ErrorKind::NotFound)??;
    Ok(disk.file_name().to_string_lossy().into())
}
