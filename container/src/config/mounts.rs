//! Reads the bundle's mounts, and puts them in order for the guest.

use std::path::{Path, PathBuf};

use container_protocol::{Mount, Source};
use oci_spec::runtime::Mount as Wanted;
use rustix::mount::MountFlags as Flags;

use super::binds::Binder;
use super::kubelet;
use super::operator::Choices;
use super::storage::Storage;
use crate::error::{Error, Result, refuse};
use crate::kept::{self, VOLUME_FILE};

const OF_THE_KERNEL: [&str; 7] = [
    "proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup", "cgroup2",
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

/// A place that a mount needs in a shared folder, which the guest could not make.
pub(crate) struct MountPoint {
    pub(crate) folder: PathBuf,
    /// From that folder.
    pub(crate) path: PathBuf,
    pub(crate) is_folder: bool,
}

/// One mount of the bundle, with its options read.
pub(super) struct Asked {
    destination: PathBuf,
    flags: Flags,
    what: What,
    /// A path in that, if it is not mounted whole.
    part: Option<PathBuf>,
}

enum What {
    /// This folder or file of the host.
    Bind(PathBuf),
    Kernels(Source),
}

fn at(destination: &Path) -> impl FnOnce(Error) -> Error {
    move |why| Error::Refused(format!("the mount at {destination:?} is refused: {why}"))
}

/// Leaves out the mounts that a volume of an annotation replaces.
pub(super) fn read(wanted: &[Wanted], bundle: &Path, choices: &Choices) -> Result<Vec<Asked>> {
    let all = wanted
        .iter()
        .map(|one| (one, Path::new("/").join(one.destination())));
    let all = all.filter(|(_, place)| choices.volumes.iter().all(|it| it.destination != *place));
    let all = all.map(|(one, place)| Asked::new(one, &place, bundle).map_err(at(&place)));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    let written = written(&all);
    for one in &mut all {
        if !choices.is_ephemeral(&one.destination) && !choices.is_plaintext(&one.destination) {
            one.look_for_its_whole(&written)?;
        }
    }
    Ok(all)
}

/// The real paths of what is mounted as writable.
pub(super) fn written(all: &[Asked]) -> Vec<PathBuf> {
    let writable = all.iter().filter(|it| !it.flags.contains(Flags::RDONLY));
    writable
        .filter_map(|it| it.what.host_path()?.canonicalize().ok())
        .collect()
}

pub(super) fn plan(
    all: &[Asked],
    binder: &Binder<'_>,
    storage: &mut Storage,
) -> Result<(Vec<Mount>, Vec<MountPoint>)> {
    let mut mounts = Vec::new();
    for Asked {
        destination,
        flags,
        what,
        part,
    } in all
    {
        let mut flags = *flags;
        let source = match what {
            What::Kernels(source) => source.clone(),
            What::Bind(path) => binder
                .bind((path, destination), &mut flags, storage)
                .map_err(at(destination))?,
        };
        let mount = Mount {
            destination: destination.clone(),
            source,
            part: part.clone(),
            flags: flags.bits(),
        };
        mounts.push((mount, what.host_path()));
    }
    for volume in &binder.choices.volumes {
        // After those that it lies in, and before those that lie in it.
        let inside = |(mount, _): &(Mount, _)| mount.destination.starts_with(&volume.destination);
        let at = mounts.iter().position(inside).unwrap_or(mounts.len());
        let flags = if volume.read_only {
            Flags::RDONLY.bits()
        } else {
            0
        };
        let (destination, source) = (volume.destination.clone(), storage.add_named(volume)?);
        mounts.insert(
            at,
            (
                Mount {
                    destination,
                    source,
                    part: None,
                    flags,
                },
                None,
            ),
        );
    }
    let point_for = |(index, (inner, its_path)): (usize, &(Mount, Option<&Path>))| {
        let mut outer = mounts[..index].iter().rev();
        let (outer, folder) =
            outer.find(|(it, _)| inner.destination.starts_with(&it.destination))?;
        let is_closed =
            matches!(outer.source, Source::Shared(_)) && outer.flags & Flags::RDONLY.bits() != 0;
        Some(MountPoint {
            folder: folder.filter(|_| is_closed)?.into(),
            path: inner
                .destination
                .strip_prefix(&outer.destination)
                .ok()?
                .into(),
            is_folder: its_path.is_none_or(Path::is_dir),
        })
    };
    let points = mounts.iter().enumerate().filter_map(point_for).collect();
    Ok((mounts.into_iter().map(|(mount, _)| mount).collect(), points))
}

impl What {
    fn host_path(&self) -> Option<&Path> {
        match self {
            Self::Bind(path) => Some(path),
            Self::Kernels(_) => None,
        }
    }
}

impl Asked {
    fn new(wanted: &Wanted, destination: &Path, bundle: &Path) -> Result<Self> {
        let options = Vec::from_iter(wanted.options().iter().flatten().map(String::as_str));
        let (mut flags, mut data) = (Flags::empty(), Vec::new());
        for &option in &options {
            match FLAGS
                .iter()
                .find(|(_, on, off)| [*on, *off].contains(&option))
            {
                Some(&(flag, on, _)) => flags.set(flag, option == on),
                None if ["shared", "rshared", "idmap", "ridmap"].contains(&option) => {
                    return refuse(format_args!(
                        "the option {option} cannot reach from a VM to its host"
                    ));
                }
                // The host's SELinux labels mean nothing in the guest.
                None if option.contains("context=") || option == COPY_UP => {}
                None if WITHOUT_EFFECT.contains(&option) => {}
                None => data.push(option),
            }
        }
        let kind = wanted.typ().as_deref().unwrap_or_default();
        let kernels = |kind: &str, data: String| {
            What::Kernels(Source::Kernel {
                kind: kind.into(),
                data,
                copy_up: options.contains(&COPY_UP),
            })
        };
        let is_bind = kind == "bind" || options.iter().any(|it| ["bind", "rbind"].contains(it));
        let what = match wanted.source() {
            Some(source) if is_bind => What::Bind(bundle.join(source)),
            None if is_bind => return refuse("it has no source"),
            _ if !OF_THE_KERNEL.contains(&kind) => {
                return refuse(format_args!(
                    "a VM cannot have the host's file system of type {kind:?}"
                ));
            }
            _ if kind.starts_with("cgroup") => kernels("cgroup2", String::new()),
            _ => kernels(kind, data.join(",")),
        };
        Ok(Self {
            destination: destination.into(),
            flags,
            what,
            part: None,
        })
    }

    /// A `subPath` lies inside the volume that its whole is, or is about to be. Any other stands for
    /// itself, so that pods can each write to their own part of one claim.
    fn look_for_its_whole(&mut self, written: &[PathBuf]) -> Result<()> {
        let path = self.what.host_path();
        let Some((path, whole)) = path.zip(path.and_then(kubelet::whole_of)) else {
            return Ok(());
        };
        let is_volume = kubelet::is_empty_dir(&whole)
            || written.contains(&whole)
            || kept::holds(&whole, VOLUME_FILE)?;
        if is_volume
            && !kept::holds(path, VOLUME_FILE)?
            && let Some(part) = kubelet::path_in(&whole, path)
        {
            self.part = Some(part).filter(|it| !it.as_os_str().is_empty());
            self.what = What::Bind(whole);
        }
        Ok(())
    }
}
