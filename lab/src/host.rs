//! The lab's own kernel and initramfs.
//!
//! The cache keeps the kernel, busybox and all modules. Those that a run needs are added for that run.

use std::fs;

use crate::{Cpu, Lab, bochs};
use images::At;
use images::Error;
use images::apt::Apt;
use images::initramfs::Initramfs;
use images::modules::{BUILT_IN, Modules};
use images::{Image, Linux, cache, kernel};

const MODULES: [&str; 4] = ["9p", "overlay", "tun", "loop"];
const FOR_QEMU: &[&str] = &["virtio_pci", "virtio_console", "9pnet_virtio", "kvm_amd"];
const FOR_BOCHS: &[&str] = &["9pnet_fd", "kvm_intel"];
const INIT: &str = include_str!("../host/init.sh");
const SUPERVISE: &str = include_str!("../host/supervise.sh");

/// The kernel and initrd of the lab itself, from the cache if they are there.
pub fn image(linux: &Linux) -> Result<Image, Error> {
    let folder = cache::entry("host", (linux, linux.fingerprint()?), false, |folder| {
        tracing::info!("building the lab (once; about 110 MB to download)");
        let (apt, image) = (Apt::new(folder)?, Image::in_folder(folder));
        // The generic kernel, because the cloud one has no 9p.
        let tree = linux.unpack(&apt, "amd64")?;
        let (busybox, mut initramfs) = (kernel::busybox(&apt)?, Initramfs::default());
        let keep = || {
            kernel::copy(&tree, &image)?;
            let (modules, kept) = (Modules::under(&tree, &busybox)?, folder.join("modules"));
            fs::create_dir(&kept).at(&kept)?;
            fs::copy(&modules.list_of_built_in, kept.join(BUILT_IN)).at(&kept)?;
            modules.files.values().try_for_each(|file| {
                let copy = kept.join(file.file_name().unwrap_or_default());
                fs::copy(file, copy).map(drop).at(file)
            })
        };
        keep().map_err(|error| name_the_source(error, linux))?;
        fs::copy(&busybox, folder.join("busybox")).at(folder)?;
        initramfs.add_busybox(&busybox)?;
        fs::write(image.initrd(), initramfs.finish()).at(image.initrd())
    });
    folder.map(Image::in_folder)
}

/// Adds to the cached initrd what `lab` needs to boot.
pub(crate) fn complete(lab: &Lab, image: &Image, to: &mut Initramfs) -> Result<(), Error> {
    to.program("init", INIT);
    to.program("supervise", SUPERVISE);
    let for_emulator = match lab.cpu {
        Cpu::Amd => FOR_QEMU,
        Cpu::Intel => {
            to.program("relay", bochs::RELAY);
            FOR_BOCHS
        }
    };
    let folder = image.folder();
    let mut modules = Modules::under(&folder.join("modules"), &folder.join("busybox"))?;
    let names = MODULES.iter().chain(for_emulator).copied();
    let mut names = names.chain(lab.modules.iter().map(String::as_str));
    let added = names.try_for_each(|name| modules.add(name, to));
    added.map_err(|error| name_the_source(error, &lab.linux))
}

/// In place of a folder of ours.
fn name_the_source(error: Error, linux: &Linux) -> Error {
    match (error, linux) {
        (Error::NoKernel(_, what), Linux::Path(path)) => Error::NoKernel(path.clone(), what),
        (Error::NoKernel(_, what), _) => Error::NoPackage(format!("kernel with {what}")),
        (error, _) => error,
    }
}
