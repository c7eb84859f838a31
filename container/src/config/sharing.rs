//! What a container would share with its host or with another container, which a VM cannot.

use std::path::{Path, PathBuf};

use oci_spec::runtime::{Hooks, Linux, LinuxDeviceType, LinuxNamespaceType as Kind};
use rustix::process::Pid;

use super::pod::Pod;
use crate::error::{Result, refuse};

pub(crate) const HOST_NETWORK: &str = "a VM cannot share the host's network. Give the container a \
                                       network namespace, and publish its ports.";

/// Whether the container has such a namespace, and its path unless it is new.
pub(super) fn namespace(linux: &Linux, kind: Kind) -> Option<Option<PathBuf>> {
    let mut all = linux.namespaces().iter().flatten();
    let path = all.find(|it| it.typ() == kind)?.path().clone();
    Some(path.filter(|path| !path.as_os_str().is_empty()))
}

/// The process whose namespace this path names.
pub(super) fn owner_of(namespace: &Path) -> Option<Pid> {
    let pid = namespace.strip_prefix("/proc").ok()?.iter().next()?;
    Pid::from_raw(pid.to_str()?.parse().ok()?)
}

/// The network namespace of the container's pod, if it has that and so shares the pod's VM.
pub(super) fn pods_network(linux: &Linux, pod: &Pod) -> Option<PathBuf> {
    let is_pods = |path: &PathBuf| pod.is_kubernetes || path.starts_with("/proc");
    let path = namespace(linux, Kind::Network).flatten().filter(is_pods);
    path.filter(|_| pod.exists() && !pod.is_sandbox)
}

/// The containers of a VM may name its sandbox's namespaces.
pub(super) fn check_namespaces(linux: &Linux, pod: &Pod) -> Result<()> {
    let sandbox = pods_network(linux, pod).map(|path| owner_of(&path));
    // CRI-O keeps a pod's in files, which do not say whose they are.
    let is_pods = |path: &Path| sandbox.is_some_and(|pid| pid.is_none() || pid == owner_of(path));
    if namespace(linux, Kind::User).is_some() {
        return refuse("a container in a VM cannot have a user namespace");
    }
    for (kind, name) in [
        (Kind::Network, "network"),
        (Kind::Pid, "processes"),
        (Kind::Ipc, "IPC"),
    ] {
        let whose = match namespace(linux, kind) {
            None if kind == Kind::Network => return refuse(HOST_NETWORK),
            None => "the host's",
            // An engine keeps a network of the container's own in a file, and names another's by a pid.
            Some(Some(path)) if kind == Kind::Network && !path.starts_with("/proc") => continue,
            Some(Some(path)) if !is_pods(&path) && !pod.is_sandbox => "another container's",
            Some(_) => continue,
        };
        return refuse(format_args!(
            "a VM cannot share {whose} {name}. Give the container a namespace of its own for that."
        ));
    }
    Ok(())
}

pub(super) fn check_features(linux: &Linux, hooks: &Hooks) -> Result<()> {
    let has = |hooks: &Option<Vec<_>>| hooks.iter().flatten().next().is_some();
    refuse_any([
        (
            "linux.timeOffsets",
            linux.time_offsets().iter().flatten().next().is_some(),
        ),
        (
            "linux.netDevices",
            linux.net_devices().iter().flatten().next().is_some(),
        ),
        ("linux.personality", linux.personality().is_some()),
        ("linux.intelRdt", linux.intel_rdt().is_some()),
        ("linux.memoryPolicy", linux.memory_policy().is_some()),
        ("a createContainer hook", has(hooks.create_container())),
        ("a startContainer hook", has(hooks.start_container())),
    ])
}

/// Refuses the first of these that is asked for.
pub(super) fn refuse_any<const N: usize>(lacking: [(&str, bool); N]) -> Result<()> {
    match lacking.into_iter().find(|(_, is_asked)| *is_asked) {
        Some((name, _)) => refuse(format_args!("a container in a VM cannot have {name}")),
        None => Ok(()),
    }
}

pub(super) fn devices(linux: &Linux) -> Result<Vec<(PathBuf, u32, u32)>> {
    let mut all = Vec::new();
    for device in linux.devices().iter().flatten() {
        let number = |number: i64| u32::try_from(number).unwrap_or(u32::MAX);
        match (device.typ(), number(device.major()), number(device.minor())) {
            // null, zero, full, the two of random, tty, tun and fuse: the guest has its own.
            (LinuxDeviceType::C, major @ 1, minor @ (3 | 5 | 7..=9))
            | (LinuxDeviceType::C, major @ 5, minor @ 0)
            | (LinuxDeviceType::C, major @ 10, minor @ (200 | 229)) => {
                all.push((device.path().clone(), major, minor));
            }
            _ => {
                return refuse(format_args!(
                    "the host's device {:?} cannot be passed to a VM. Do without --device and --privileged.",
                    device.path()
                ));
            }
        }
    }
    Ok(all)
}
