//! Makes the container's mounts, and its root the caller's.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use container_protocol::{Container, Mount, Source};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::error::{Answer, During, Reason};
use crate::files::{bind, mount_new, resolve};
use crate::places::{self, Places};
use crate::{copy, disks, kubelet};

const DEVICES: [(&str, u32, u32); 6] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
];
const LINKS: [(&str, &str); 6] = [
    ("core", "/proc/kcore"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The caller has a mount namespace of its own. `cwd` is made if the image lacks it.
pub fn make(container: &Container, cwd: &Path) -> Answer<()> {
    let root = Places::of(&container.id).root();
    rustix::process::umask(Mode::from_raw_mode(0o022));
    add_mounts(&root, container)?;
    let made = resolve(&root, cwd).and_then(fs::create_dir_all);
    made.during(format_args!("make {}", cwd.display()))?;
    add_devices(&root, container).during("fill /dev")?;
    restrict(&root, container).during("hide or protect a path")?;
    // The initramfs cannot be unmounted, so it is covered.
    rustix::process::chdir(&root)
        .and_then(|()| mount::mount_move(".", "/"))
        // What is the other containers' goes, and is not kept busy from here.
        .and_then(|()| mount::unmount(places::ALL, UnmountFlags::DETACH))
        .and_then(|()| rustix::process::chroot("."))
        .during("enter the root")
}

/// A served folder turns read-only once the mounts in it have their places.
fn add_mounts(root: &Path, container: &Container) -> Answer<()> {
    let mut still_writable = Vec::new();
    for mount in &container.mounts {
        let flags = MountFlags::from_bits_retain(mount.flags);
        let mut attempt = || {
            let path = resolve(root, &mount.destination).during("follow its links")?;
            if matches!(mount.source, Source::Served(_)) && disks::holds_another(container, mount) {
                add(mount, &path, flags - MountFlags::RDONLY, container)?;
                still_writable.push((File::open(path).during("open it")?, flags));
                return Ok(());
            }
            add(mount, &path, flags, container)
        };
        attempt().during(format_args!("make {}", mount.destination.display()))?;
    }
    still_writable.iter().try_for_each(|(folder, flags)| {
        let path = format!("/proc/self/fd/{}", folder.as_raw_fd());
        mount::mount_remount(path, MountFlags::BIND | *flags, "").during("make a mount read-only")
    })
}

fn add(wanted: &Mount, path: &Path, flags: MountFlags, container: &Container) -> Answer<()> {
    match &wanted.source {
        Source::Kernel {
            kind,
            data,
            copy_up,
        } if *copy_up && path.is_dir() => {
            let aside = Path::new("/aside");
            mount_new(kind, kind, aside, flags - MountFlags::RDONLY, data)?;
            let fill = || -> io::Result<()> {
                copy::contents(path, aside)?;
                if !data.contains("mode=") {
                    fs::set_permissions(aside, path.metadata()?.permissions())?;
                }
                mount::mount_move(aside, path)?;
                Ok(mount::mount_remount(path, MountFlags::BIND | flags, "")?)
            };
            fill().during("copy what it covers")
        }
        Source::Kernel { kind, data, .. } => mount_new(kind, kind, path, flags, data),
        source => {
            let source = disks::path_of(source, container)
                .ok_or(Reason::new("it is not on the served disk"))?;
            match &wanted.part {
                Some(part) => kubelet::bind_part((&source, part), path, flags),
                None => bind(&source, path, flags),
            }
            .during("bind it")
        }
    }
}

fn unless_it_exists(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn add_devices(root: &Path, container: &Container) -> io::Result<()> {
    rustix::process::umask(Mode::empty());
    let usual = DEVICES.map(|(path, major, minor)| (path.into(), major, minor));
    for (path, major, minor) in usual.iter().chain(&container.nodes) {
        let (path, mode) = (resolve(root, path)?, Mode::from_raw_mode(0o666));
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        let number = makedev(*major, *minor);
        let made = mknodat(CWD, path, FileType::CharacterDevice, mode, number);
        unless_it_exists(made.map_err(Into::into))?;
    }
    let dev = resolve(root, "/dev".as_ref())?;
    let link = |(name, target)| unless_it_exists(symlink(target, dev.join(name)));
    LINKS.into_iter().try_for_each(link)
}

fn restrict(root: &Path, container: &Container) -> io::Result<()> {
    for path in &container.read_only_paths {
        let path = resolve(root, path)?;
        if path.exists() {
            bind(&path, &path, MountFlags::RDONLY)?;
        }
    }
    for path in &container.masked_paths {
        let path = resolve(root, path)?;
        if path.is_dir() {
            mount::mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None)?;
        } else if path.exists() {
            mount::mount_bind("/dev/null", path)?;
        }
    }
    if container.read_only {
        mount::mount_remount(root, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}
