//! What a container's VM boots: Debian's cloud kernel, its modules and `mke2fs`.

use std::fs;
use std::path::Path;

use crate::apt::Apt;
use crate::error::At;
use crate::host_guest::{self, HOST_GUEST};
use crate::linux::{self, Linux};
use crate::modules::Modules;
use crate::{Error, Image, cache, linked, on_demand};

const MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtio_balloon",
    "pvpanic_mmio",
    "vmw_vsock_virtio_transport",
    "erofs",
    "overlay",
];

/// Those that have bytes in the guest, beside its kernel.
const PACKAGES: [&str; 3] = ["busybox-static", "e2fsprogs", "libc6"];

/// The kernel for containers, and an initrd that lacks only `/init`, from the cache if they are
/// there. With `refresh` they are built again from the newest packages.
pub fn container_guest(refresh: bool) -> Result<Image, Error> {
    let build = |folder: &Path| build(&Apt::new(folder)?, &Image::in_folder(folder));
    cache::entry("container-guest", list_of_modules(), refresh, build).map(Image::in_folder)
}

/// The same from the host's own folder, if it is set up and `CRYPTVMM_CACHE` names no other.
pub fn guest_for_the_engines(refresh: bool) -> Result<Image, Error> {
    let home = Path::new(HOST_GUEST);
    match home.is_dir() && std::env::var_os("CRYPTVMM_CACHE").is_none_or(|it| it.is_empty()) {
        true => {
            let is_outdated = !host_guest::was_made_with(home, &list_of_modules());
            host_guest::newest(home, refresh || is_outdated, recipe, build)
        }
        false => container_guest(refresh),
    }
}

fn recipe(apt: &Apt) -> Result<String, Error> {
    let kernel = Linux::newest_package(apt, linux::GUEST_FLAVOUR)?;
    let versions = apt.versions(PACKAGES.into_iter().chain([&*kernel]))?;
    Ok(versions + &list_of_modules())
}

fn list_of_modules() -> String {
    let [first, later] = [MODULES, on_demand::WANTED].map(|list| list.join(" "));
    format!("Modules: {first}; {later}\n")
}

fn build(apt: &Apt, image: &Image) -> Result<(), Error> {
    tracing::info!("building the containers' guest (about 40 MB to download)");
    let (mut initramfs, busybox) = linux::for_a_guest(apt, image, MODULES)?;
    on_demand::gather(&Modules::under(&apt.tree, &busybox)?, &busybox, image)?;
    linked::unpack(apt, &["e2fsprogs"])?;
    let mke2fs = apt.find("mke2fs", |path| path.ends_with("sbin/mke2fs"))?;
    initramfs.copy_program("bin/mke2fs", &mke2fs)?;
    for (path, from) in linked::libraries(apt, &mke2fs)? {
        initramfs.copy_program(&path, &from)?;
    }
    fs::write(image.initrd(), initramfs.finish()).at(image.initrd())
}
