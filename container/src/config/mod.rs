//! Turns a bundle and the operator's file into a [`Plan`], or refuses them. It changes nothing.

mod features;
mod machine;
mod mounts;
mod operator;
mod process;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use container_protocol::{Container, Process};
use oci_spec::runtime::{Hooks, Linux, LinuxDeviceType, LinuxNamespaceType, Spec};
use serde::de::DeserializeOwned;
use vmm::VmConfig;

use crate::error::{During, Error, Result, refuse};
pub use features::features;
use operator::Operator;
pub(crate) use process::for_exec;
pub use process::{Changes, parse_signal};

/// How containerd and CRI-O mark the container that only holds a pod's namespaces.
const SANDBOX_MARKS: [&str; 2] = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri-o.ContainerType",
];

/// podman 4 marks none, but its own has this command, which only waits for a signal.
const PODMANS_PAUSE: [&str; 2] = ["/catatonit", "-P"];

/// All that is needed to run a container.
pub(crate) struct Plan {
    pub(crate) rootfs: PathBuf,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) hooks: Hooks,
    pub(crate) process: Process,
    /// Without its interfaces, which may come after `create`.
    pub(crate) container: Container,
    /// The name on the served disk, and the host's path, of each mount that is there.
    pub(crate) served: Vec<(String, PathBuf)>,
    /// Without its kernel, its network and the served disk.
    pub(crate) vm: VmConfig,
    /// A folder with the guest's kernel and initrd, in place of the cache.
    pub(crate) guest: Option<PathBuf>,
    /// The network and UTS namespaces to join, where they are not to be new.
    pub(crate) network: Option<PathBuf>,
    pub(crate) uts: Option<PathBuf>,
    /// A pod's sandbox runs nothing, and gets no VM.
    pub(crate) is_sandbox: bool,
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json = fs::read(path).during(format_args!("read {}", path.display()))?;
    control::parse_body(&json)
        .map_err(|error| Error::Refused(format!("{}: {error}", path.display())))
}

fn read_spec(bundle: &Path) -> Result<Spec> {
    let spec: Spec = read_json(&bundle.join("config.json"))?;
    if !spec.version().starts_with("1.") {
        return refuse(format_args!(
            "ociVersion {:?} is not one of 1.x",
            spec.version()
        ));
    }
    Ok(spec)
}

impl Plan {
    /// `operator` is the operator's file, if it is not the usual one.
    pub(crate) fn new(bundle: &Path, operator: Option<&Path>) -> Result<Self> {
        let (spec, operator) = (read_spec(bundle)?, Operator::load(operator)?);
        let (Some(root), Some(process), Some(linux)) = (spec.root(), spec.process(), spec.linux())
        else {
            return refuse("config.json needs root, process and linux");
        };
        let rootfs = bundle.join(root.path());
        if root.path().as_os_str().is_empty() || !rootfs.is_dir() {
            return refuse(format_args!("root.path: {rootfs:?} is not a folder"));
        }
        let annotations = BTreeMap::from_iter(spec.annotations().clone().unwrap_or_default());
        let is_marked = |mark: &&str| annotations.get(*mark).is_some_and(|kind| kind == "sandbox");
        let only_pauses = process.args().iter().flatten().eq(PODMANS_PAUSE);
        let is_sandbox = only_pauses || SANDBOX_MARKS.iter().any(is_marked);
        let hooks = spec.hooks().clone().unwrap_or_default();
        check_features(linux, &hooks)?;

        let choices = operator.settle(&annotations)?;
        let wanted = spec.mounts().as_deref().filter(|_| !is_sandbox);
        let mounts = mounts::plan(wanted.unwrap_or_default(), bundle, &choices)?;
        let (vm, limits) = machine::plan(linux.resources().as_ref(), &choices, &operator)?;
        let paths = |list: &Option<Vec<String>>| list.iter().flatten().map(Into::into).collect();
        let container = Container {
            hostname: spec.hostname().clone().unwrap_or_default(),
            domainname: spec.domainname().clone(),
            read_only: root.readonly().unwrap_or(false),
            mounts: mounts.for_guest,
            devices: devices(linux)?,
            masked_paths: paths(linux.masked_paths()),
            read_only_paths: paths(linux.readonly_paths()),
            sysctls: linux.sysctl().iter().flatten().map(sysctl).collect(),
            limits,
            interfaces: Vec::new(),
        };
        let Some(network) = namespace(linux, LinuxNamespaceType::Network) else {
            return refuse(HOST_NETWORK);
        };
        Ok(Self {
            rootfs,
            annotations,
            hooks,
            process: process::convert(process)?,
            container,
            served: mounts.served,
            vm,
            guest: operator.guest,
            network,
            uts: namespace(linux, LinuxNamespaceType::Uts).flatten(),
            is_sandbox,
        })
    }
}

pub(crate) const HOST_NETWORK: &str = "a VM cannot share the host's network. Give the container a \
                                       network namespace, and publish its ports.";

/// Whether the container has such a namespace, and its path unless it is new.
fn namespace(linux: &Linux, kind: LinuxNamespaceType) -> Option<Option<PathBuf>> {
    let found = linux
        .namespaces()
        .iter()
        .flatten()
        .find(|it| it.typ() == kind)?;
    Some(
        found
            .path()
            .clone()
            .filter(|path| !path.as_os_str().is_empty()),
    )
}

fn check_features(linux: &Linux, hooks: &Hooks) -> Result<()> {
    let has = |hooks: &Option<Vec<_>>| hooks.iter().flatten().next().is_some();
    let lacking = [
        (
            "a user namespace",
            namespace(linux, LinuxNamespaceType::User).is_some(),
        ),
        (
            "linux.timeOffsets",
            linux.time_offsets().iter().flatten().next().is_some(),
        ),
        (
            "linux.netDevices",
            linux.net_devices().iter().flatten().next().is_some(),
        ),
        ("linux.personality", linux.personality().is_some()),
        ("a createContainer hook", has(hooks.create_container())),
        ("a startContainer hook", has(hooks.start_container())),
    ];
    match lacking.into_iter().find(|(_, is_asked)| *is_asked) {
        Some((name, _)) => refuse(format_args!("a container in a VM cannot have {name}")),
        None => Ok(()),
    }
}

/// As in sysctl(8), dots separate the parts unless a slash comes first.
fn sysctl((name, value): (&String, &String)) -> (String, String) {
    let has_dots = name.chars().find(|c| "./".contains(*c)) == Some('.');
    let swap = |c| match c {
        '.' if has_dots => '/',
        '/' if has_dots => '.',
        other => other,
    };
    (name.chars().map(swap).collect(), value.clone())
}

fn devices(linux: &Linux) -> Result<Vec<(PathBuf, u32, u32)>> {
    let mut all = Vec::new();
    for device in linux.devices().iter().flatten() {
        let number = |number: i64| u32::try_from(number).unwrap_or(u32::MAX);
        match (device.typ(), number(device.major()), number(device.minor())) {
            // null, zero, full, the two of random, tty and fuse: the guest has its own.
            (LinuxDeviceType::C, major @ 1, minor @ (3 | 5 | 7..=9))
            | (LinuxDeviceType::C, major @ 5, minor @ 0)
            | (LinuxDeviceType::C, major @ 10, minor @ 229) => {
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

#[cfg(test)]
mod tests;
