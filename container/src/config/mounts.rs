//! Decides what each mount becomes in the guest. None lets a write be lost without a word.

use std::fs;
use std::path::{Path, PathBuf};

use container_protocol::{Mount, Source};
use oci_spec::runtime::Mount as Wanted;
use rustix::mount::MountFlags as Flags;

use super::losses::Anonymous;
use super::operator::Choices;
use crate::error::{Error, Result};

/// The disks before the first volume: the served one and the scratch one.
const FIRST_VOLUME: u8 = 2;
const OF_THE_KERNEL: [&str; 7] = [
    "proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup", "cgroup2",
];
/// Engines write these anew for each start, so what a container writes to them need not last.
const MADE_FOR_EACH_START: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
/// Engines mount these as writable without being asked. Otherwise they are read-only here.
const OF_THE_ENGINE: [&str; 9] = [
    "/dev/termination-log",
    "/etc/group",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/localtime",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/run/.containerenv",
    "/run/secrets",
];
/// Each flag, with the option that sets it and the one that clears it.
pub(super) const FLAGS: [(Flags, &str, &str); 10] = [
    (Flags::RDONLY, "ro", "rw"),
    (Flags::RDONLY, "rro", "rrw"),
    (Flags::NOSUID, "nosuid", "suid"),
    (Flags::NODEV, "nodev", "dev"),
    (Flags::NOEXEC, "noexec", "exec"),
    (Flags::NOATIME, "noatime", "atime"),
    (Flags::NODIRATIME, "nodiratime", "diratime"),
    (Flags::RELATIME, "relatime", "norelatime"),
    (Flags::STRICTATIME, "strictatime", "nostrictatime"),
    (Flags::SYNCHRONOUS, "sync", "async"),
];
/// Options that need nothing done, since no mount passes between the host and the guest.
pub(super) const WITHOUT_EFFECT: [&str; 9] = [
    "bind",
    "rbind",
    "defaults",
    "private",
    "rprivate",
    "slave",
    "rslave",
    "unbindable",
    "runbindable",
];
pub(super) const COPY_UP: &str = "tmpcopyup";

/// Why a mount is refused.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the option {0} cannot reach from a VM to its host")]
    Option(String),
    #[error("it has no source")]
    NoSource,
    #[error("a VM cannot have the host's file system of type {0:?}")]
    Kind(String),
    #[error("{0:?}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0:?} is a socket, a pipe or a device, which a VM cannot share")]
    Special(PathBuf),
    #[error("{0:?} is a view of the host's kernel, which a VM cannot share")]
    OfTheKernel(PathBuf),
    #[error(
        "it is writable, and writes would reach {0:?} in plaintext. Mount it read-only, keep the \
         writes with the annotation cryptvmm.volume.NAME={place}, or let them end with the container \
         with cryptvmm.ephemeral={place}.",
        place = .1.display()
    )]
    Writable(PathBuf, PathBuf),
}

#[derive(Default)]
pub(super) struct Mounts {
    pub(super) for_guest: Vec<Mount>,
    pub(super) served: Vec<(String, PathBuf)>,
    /// Those that are ephemeral, though the user has not said so.
    pub(super) anonymous: Vec<Anonymous>,
}

pub(super) fn plan(wanted: &[Wanted], bundle: &Path, choices: &Choices) -> Result<Mounts> {
    let mut mounts = Mounts::default();
    for one in wanted {
        let destination = Path::new("/").join(one.destination());
        if !choices
            .volumes
            .iter()
            .any(|volume| volume.destination == destination)
        {
            let refused =
                |why| Error::Refused(format!("the mount at {destination:?} is refused: {why}"));
            mounts
                .add(one, &destination, bundle, choices)
                .map_err(refused)?;
        }
    }
    for (disk, volume) in (FIRST_VOLUME..u8::MAX).zip(&choices.volumes) {
        // After those that it lies in, and before those that lie in it.
        let inside = |mount: &Mount| mount.destination.starts_with(&volume.destination);
        let at = mounts.for_guest.iter().position(inside);
        let mount = Mount {
            destination: volume.destination.clone(),
            source: Source::Volume(disk),
            flags: if volume.read_only {
                Flags::RDONLY.bits()
            } else {
                0
            },
        };
        mounts
            .for_guest
            .insert(at.unwrap_or(mounts.for_guest.len()), mount);
    }
    Ok(mounts)
}

impl Mounts {
    fn add(
        &mut self,
        wanted: &Wanted,
        destination: &Path,
        bundle: &Path,
        choices: &Choices,
    ) -> Result<(), Refusal> {
        let options: Vec<_> = wanted
            .options()
            .iter()
            .flatten()
            .map(String::as_str)
            .collect();
        let (mut flags, mut data) = (Flags::empty(), Vec::new());
        for &option in &options {
            match FLAGS
                .iter()
                .find(|(_, on, off)| [*on, *off].contains(&option))
            {
                Some(&(flag, on, _)) => flags.set(flag, option == on),
                None if ["shared", "rshared", "idmap", "ridmap"].contains(&option) => {
                    return Err(Refusal::Option(option.into()));
                }
                // The host's SELinux labels mean nothing in the guest.
                None if option.contains("context=") || option == COPY_UP => {}
                None if WITHOUT_EFFECT.contains(&option) => {}
                None => data.push(option),
            }
        }
        let kind = wanted.typ().as_deref().unwrap_or_default();
        let kernels = |kind: &str, data: String| Source::Kernel {
            kind: kind.into(),
            data,
            copy_up: options.contains(&COPY_UP),
        };
        let is_bind = kind == "bind"
            || options
                .iter()
                .any(|option| ["bind", "rbind"].contains(option));
        let source = if is_bind {
            let path = bundle.join(wanted.source().as_ref().ok_or(Refusal::NoSource)?);
            let is_fresh = MADE_FOR_EACH_START.map(Path::new).contains(&destination);
            let is_ephemeral =
                choices.is_ephemeral(destination) || (is_fresh && is_in_engines_folder(&path));
            if is_the_engines(destination, &path) && !is_ephemeral {
                flags |= Flags::RDONLY;
            }
            match shared_memory(destination, &path) {
                Some(size) => kernels("tmpfs", format!("mode=1777,size={size}")),
                None => self.serve(path, destination, flags, is_ephemeral)?,
            }
        } else if kind.starts_with("cgroup") && OF_THE_KERNEL.contains(&kind) {
            kernels("cgroup2", String::new())
        } else if OF_THE_KERNEL.contains(&kind) {
            kernels(kind, data.join(","))
        } else {
            return Err(Refusal::Kind(kind.into()));
        };
        let (destination, flags) = (destination.into(), flags.bits());
        self.for_guest.push(Mount {
            destination,
            source,
            flags,
        });
        Ok(())
    }

    fn serve(
        &mut self,
        path: PathBuf,
        destination: &Path,
        flags: Flags,
        is_ephemeral: bool,
    ) -> Result<Source, Refusal> {
        let about =
            fs::metadata(&path).map_err(|error| Refusal::Unreadable(path.clone(), error))?;
        if !about.is_dir() && !about.is_file() {
            return Err(Refusal::Special(path));
        }
        let made_up = [
            libc::PROC_SUPER_MAGIC,
            libc::SYSFS_MAGIC,
            libc::CGROUP2_SUPER_MAGIC,
        ];
        if rustix::fs::statfs(&path).is_ok_and(|system| made_up.contains(&system.f_type)) {
            return Err(Refusal::OfTheKernel(path));
        }
        let name = format!("mount{}", self.served.len());
        let source = if flags.contains(Flags::RDONLY) {
            Source::Served(name.clone())
        } else if is_ephemeral {
            Source::Ephemeral(name.clone())
        } else if is_anonymous_volume(&path) {
            let (destination, source) = (destination.into(), path.clone());
            self.anonymous.push(Anonymous {
                destination,
                source,
            });
            Source::Ephemeral(name.clone())
        } else {
            return Err(Refusal::Writable(path, destination.into()));
        };
        self.served.push((name, path));
        Ok(source)
    }
}

/// The size of the tmpfs that an engine has mounted for a container's `/dev/shm`, if this is that.
fn shared_memory(destination: &Path, source: &Path) -> Option<u64> {
    let system = rustix::fs::statfs(source).ok()?;
    let is_own = destination == Path::new("/dev/shm") && is_in_engines_folder(source);
    is_own.then_some(system.f_blocks * system.f_bsize.cast_unsigned())
}

/// Whether it is one of the files that an engine keeps for a container or a pod, in a folder named by
/// its id. podman, CRI-O and Docker have one more folder in between for some.
fn is_in_engines_folder(path: &Path) -> bool {
    let folder = path.parent().unwrap_or(path);
    let is_between = folder.ends_with("userdata") || folder.ends_with("mounts");
    has_random_name(folder.parent().filter(|_| is_between).unwrap_or(folder))
}

/// Engines name what they make by 64 random hexadecimal digits.
fn has_random_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.len() == 64 && name.iter().all(u8::is_ascii_hexdigit)
}

/// The last are podman's `--secret`, which can be anywhere.
fn is_the_engines(destination: &Path, source: &Path) -> bool {
    OF_THE_ENGINE.iter().any(|own| destination.starts_with(own))
        || source
            .parent()
            .is_some_and(|folder| folder.ends_with("userdata/secrets"))
}

/// What an engine makes for an image's `VOLUME`.
fn is_anonymous_volume(path: &Path) -> bool {
    let folder = path
        .parent()
        .filter(|_| path.ends_with("_data"))
        .unwrap_or(path);
    has_random_name(folder)
        && folder
            .parent()
            .is_some_and(|parent| parent.ends_with("volumes"))
}
