//! The demo guest again, as most launchers want a guest: on an ext4 root disk.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::NewcReader;

use crate::error::At;
use crate::initramfs::{FOLDER, Initramfs, LINK};
use crate::{Error, Image, cache, demo_guest, tool};

const INIT: &str = include_str!("../guest/mount-root.sh");
const SIZE: u64 = 32 << 20;

/// A kernel, an initrd that only mounts `root=`, and the disk for it.
#[derive(Clone, Debug)]
pub struct DiskGuest {
    /// The kernel and the initrd.
    pub image: Image,
    /// A raw ext4 image with no partitions. It is the cache's, so copy it or attach it read-only.
    pub disk: PathBuf,
}

/// The demo guest on a disk, from the cache if it is there. It needs e2fsprogs.
pub fn disk_guest() -> Result<DiskGuest, Error> {
    let demo = demo_guest(false)?;
    let built = fs::metadata(demo.initrd()).and_then(|file| file.modified());
    let recipe = (demo.folder(), built.at(demo.initrd())?, INIT, SIZE);
    let folder = cache::entry("disk", recipe, false, |folder| build(&demo, folder))?;
    Ok(DiskGuest {
        disk: folder.join("root.ext4"),
        image: Image::in_folder(folder),
    })
}

fn build(demo: &Image, folder: &Path) -> Result<(), Error> {
    let (image, tree) = (Image::in_folder(folder), folder.join("tree"));
    fs::copy(demo.kernel(), image.kernel()).at(image.kernel())?;
    let mut initramfs = split(&demo.initrd(), &tree).at(demo.initrd())?;
    initramfs.program("init", INIT);
    for folder in ["dev", "mnt", "proc", "sys"] {
        initramfs.folder(folder, 0o755);
    }
    fs::write(image.initrd(), initramfs.finish()).at(image.initrd())?;

    let disk = folder.join("root.ext4");
    (File::create(&disk).and_then(|disk| disk.set_len(SIZE))).at(&disk)?;
    let mut format = Command::new("/sbin/mke2fs");
    format.args(["-q", "-t", "ext4", "-b", "4096", "-L", "root", "-d"]);
    tool::bytes(format.args([&tree, &disk]))?;
    fs::remove_dir_all(&tree).at(&tree)
}

/// Unpacks `initrd` into `tree`, and returns the part of it that can mount a disk.
fn split(initrd: &Path, tree: &Path) -> io::Result<Initramfs> {
    let (mut archive, mut early) = (File::open(initrd)?, Initramfs::default());
    fs::create_dir(tree)?;
    loop {
        let (mut reader, mut bytes) = (NewcReader::new(archive)?, Vec::new());
        if reader.entry().is_trailer() {
            return Ok(early);
        }
        reader.read_to_end(&mut bytes)?;
        let (name, mode) = (reader.entry().name(), reader.entry().mode());
        let (path, permissions) = (tree.join(name), mode & 0o7777);
        match mode - permissions {
            LINK => {
                let target = String::from_utf8_lossy(&bytes);
                early.link(name, &target);
                symlink(&*target, &path)?;
            }
            FOLDER => {
                fs::create_dir(&path)?;
                fs::set_permissions(&path, Permissions::from_mode(permissions))?;
            }
            _ => {
                if name == "bin/busybox" || name.starts_with("modules/") {
                    early.program(name, &bytes);
                }
                if !name.starts_with("modules/") {
                    fs::write(&path, &bytes)?;
                    fs::set_permissions(&path, Permissions::from_mode(permissions))?;
                }
            }
        }
        archive = reader.finish()?;
    }
}
