//! The modules that a container's guest loads when they are first needed, with busybox's `modprobe`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::error::At;
use crate::modules::Modules;
use crate::{Error, Image, tool};

/// The parts of the kernel's tree that a container can use: networks, filters, ciphers and FUSE.
pub(crate) const WANTED: &[&str] = &[
    "arch/x86/crypto",
    "crypto",
    "drivers/net",
    "fs/fuse",
    "lib",
    "net",
];
const HARDWARE: &str = "drivers/net/ethernet";

/// Fills the image's folder for them. It has `modprobe`, and the guest's `lib/modules`.
pub(crate) fn gather(all: &Modules, busybox: &Path, image: &Image) -> Result<(), Error> {
    let from = all.list_of_built_in.parent().unwrap_or(busybox);
    let (release, top) = (from.file_name().unwrap_or_default(), image.on_demand());
    let copy = |file: &Path, to: &Path| {
        fs::create_dir_all(to.parent().unwrap_or(to))
            .and_then(|()| fs::copy(file, to))
            .at(to)
    };
    let is_wanted = |name: &&Path| {
        let is_in = |part: &str| name.starts_with(Path::new("kernel").join(part));
        WANTED.iter().any(|part| is_in(part)) && !is_in(HARDWARE)
    };
    let names = all.files.values().flat_map(|it| it.strip_prefix(from));
    let folder = top.join("lib/modules").join(release);
    for name in names
        .filter(is_wanted)
        .chain([crate::modules::BUILT_IN.as_ref()])
    {
        copy(&from.join(name), &folder.join(name))?;
    }
    copy(busybox, &top.join("modprobe"))?;
    let mut depmod = Command::new(busybox);
    tool::bytes(depmod.args(["depmod", "-b"]).arg(top).arg(release)).map(drop)
}
