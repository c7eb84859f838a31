//! What a container's VM boots: Debian's cloud kernel, its modules and `mke2fs`.

use std::fs;
use std::path::Path;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, Image, cache, linked, linux};

const MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "pvpanic_mmio",
    "vmw_vsock_virtio_transport",
    "erofs",
    "overlay",
];

/// The kernel for containers, and an initrd that lacks only `/init`, from the cache if they are
/// there. With `refresh` they are built again from the newest packages.
pub fn container_guest(refresh: bool) -> Result<Image, Error> {
    cache::entry("container-guest", MODULES, refresh, build).map(Image::in_folder)
}

fn build(folder: &Path) -> Result<(), Error> {
    tracing::info!("building the containers' guest (once; about 40 MB to download)");
    let (apt, image) = (Apt::new(folder)?, Image::in_folder(folder));
    let (mut initramfs, _) = linux::for_a_guest(&apt, &image, MODULES)?;
    linked::unpack(&apt, &["e2fsprogs"])?;
    let mke2fs = apt.find("mke2fs", |path| path.ends_with("sbin/mke2fs"))?;
    initramfs.copy_program("bin/mke2fs", &mke2fs)?;
    for (path, from) in linked::libraries(&apt, &mke2fs)? {
        initramfs.copy_program(&path, &from)?;
    }
    fs::write(image.initrd(), initramfs.finish()).at(image.initrd())
}
