//! The demo guest: Debian's cloud kernel, a busybox shell, nginx and socat, all in an initramfs.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use crate::apt::Apt;
use crate::error::At;
use crate::initramfs::Initramfs;
use crate::{Error, Image, cache, linked, linux};

/// The demo guest's address, in a /24.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 16, 0, 2);
/// The address to give the host's end of the demo guest's tap.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 16, 0, 1);

const MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtio_balloon",
    "pvpanic_mmio",
    "vmw_vsock_virtio_transport",
    "virtiofs",
];
/// Each is the name of its package too.
const PROGRAMS: &[&str] = &["nginx", "socat"];
const INIT: &str = include_str!("../guest/init.sh");
const FILES: &[(&str, &str)] = &[
    ("modules/load", include_str!("../guest/modules.sh")),
    ("etc/inittab", include_str!("../guest/inittab")),
    ("etc/nginx/nginx.conf", include_str!("../guest/nginx.conf")),
    ("srv/index.html", include_str!("../guest/index.html")),
    ("etc/group", "root:x:0:\nwww-data:x:33:\n"),
    (
        "etc/passwd",
        "root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/srv:/bin/false\n",
    ),
];
const FOLDERS: &[&str] = &["mnt", "root", "run", "var/lib/nginx", "var/log/nginx"];

/// The demo guest, from the cache if it is there. With `refresh` it is built again from the
/// newest packages.
pub fn demo_guest(refresh: bool) -> Result<Image, Error> {
    let recipe = (MODULES, PROGRAMS, INIT, FILES, FOLDERS);
    cache::entry("guest", recipe, refresh, build).map(Image::in_folder)
}

fn build(folder: &Path) -> Result<(), Error> {
    tracing::info!("building the demo guest (once; about 50 MB to download)");
    let (apt, image) = (Apt::new(folder)?, Image::in_folder(folder));
    let (mut initramfs, busybox) = linux::for_a_guest(&apt, &image, MODULES)?;
    initramfs.add_busybox(&busybox)?;
    initramfs.program("init", INIT);
    initramfs.folder("tmp", 0o1777);
    for folder in FOLDERS {
        initramfs.folder(folder, 0o755);
    }
    for (path, contents) in FILES {
        initramfs.file(path, contents);
    }
    add_programs(&apt, &mut initramfs)?;
    fs::write(image.initrd(), initramfs.finish()).at(image.initrd())
}

fn add_programs(apt: &Apt, initramfs: &mut Initramfs) -> Result<(), Error> {
    linked::unpack(apt, PROGRAMS)?;
    let mut files = BTreeMap::new();
    for name in PROGRAMS {
        // Debian 13's socat is a link to socat1.
        let names = [
            format!("sbin/{name}"),
            format!("bin/{name}"),
            format!("bin/{name}1"),
        ];
        let program = apt.find(name, |path| names.iter().any(|name| path.ends_with(name)))?;
        files.extend(linked::libraries(apt, &program)?);
        files.insert(format!("usr/sbin/{name}"), program);
    }
    (files.iter()).try_for_each(|(path, from)| initramfs.copy_program(path, from))
}
