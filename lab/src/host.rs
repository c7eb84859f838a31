//! The lab's own kernel and initramfs.

use std::fs;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, Image, Kernel, cache, kernel};

const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "kvm_amd",
    "tun",
    "loop",
];
const INIT: &str = include_str!("../host/init.sh");
const SUPERVISE: &str = include_str!("../host/supervise.sh");

/// The kernel and initrd of the lab itself, from the cache if they are there.
pub fn image(version: Kernel) -> Result<Image, Error> {
    let folder = cache::entry(
        "host",
        (version, MODULES, INIT, SUPERVISE),
        false,
        |folder| {
            tracing::info!("building the lab (once; about 110 MB to download)");
            let (apt, image) = (Apt::new(folder)?, Image::in_folder(folder));
            // The generic kernel, because the cloud one has no 9p.
            let mut initramfs = kernel::base_system(&apt, &image, ("amd64", version), MODULES)?;
            initramfs.program("init", INIT);
            initramfs.program("supervise", SUPERVISE);
            fs::write(image.initrd(), initramfs.finish()).at(image.initrd())
        },
    );
    folder.map(Image::in_folder)
}
