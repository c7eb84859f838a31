//! Turns a bundle and the operator's file into a [`Plan`], or refuses them. It changes nothing.

mod features;
mod losses;
mod machine;
mod mounts;
mod name;
mod operator;
mod pod;
mod process;
mod resources;
mod seccomp;
mod sharing;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use container_protocol::{Container, Process};
use oci_spec::runtime::{Hooks, LinuxNamespaceType, Spec};
use serde::de::DeserializeOwned;
use vmm::VmConfig;

use crate::cgroup::Cgroup;
use crate::error::{Error, Result, refuse};
pub use features::features;
use losses::Writes;
use operator::Operator;
use pod::Pod;
pub(crate) use process::for_exec;
pub use process::{Changes, parse_signal};
pub(crate) use sharing::HOST_NETWORK;
use sharing::namespace;

/// All that is needed to run a container.
pub(crate) struct Plan {
    /// What its engine calls it, if that can be found out.
    pub(crate) name: Option<String>,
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
    /// The cgroup on the host, and its files with their values.
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) on_host: Vec<(String, String)>,
    /// A file to create with the container. It is refused a second start.
    pub(crate) runs_once: Option<PathBuf>,
    /// A pod's sandbox runs nothing, and gets no VM.
    pub(crate) is_sandbox: bool,
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    control::read_json_file(path)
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
        let pod = Pod::of(&annotations, process.args().as_deref().unwrap_or_default());
        let hooks = spec.hooks().clone().unwrap_or_default();
        sharing::check_namespaces(linux, &pod)?;
        sharing::check_features(linux, &hooks)?;

        let choices = operator.settle(&annotations, &pod)?;
        let wanted = spec.mounts().as_deref().filter(|_| !pod.is_sandbox);
        let mounts = mounts::plan(wanted.unwrap_or_default(), bundle, &choices)?;
        let limits = resources::plan(linux.resources().as_ref())?;
        let vm = machine::plan(&limits, &choices, &operator)?;
        let cgroup = linux.cgroups_path().as_deref();
        let cgroup = cgroup.filter(|path| !path.as_os_str().is_empty());
        let filter = linux.seccomp().as_ref().map(seccomp::compile);
        let paths = |list: &Option<Vec<String>>| list.iter().flatten().map(Into::into).collect();
        let container = Container {
            hostname: spec.hostname().clone().unwrap_or_default(),
            domainname: spec.domainname().clone(),
            read_only: root.readonly().unwrap_or(false),
            mounts: mounts.for_guest,
            devices: sharing::devices(linux)?,
            masked_paths: paths(linux.masked_paths()),
            read_only_paths: paths(linux.readonly_paths()),
            sysctls: linux.sysctl().iter().flatten().map(sysctl).collect(),
            limits: limits.in_guest,
            seccomp: filter.transpose()?.unwrap_or_default(),
            interfaces: Vec::new(),
        };
        let process = process::convert(process)?;
        let writes = Writes {
            bundle,
            has_writable_root: !container.read_only && !pod.is_sandbox,
            anonymous: &mounts.anonymous,
        };
        let runs_once = losses::check(&writes, &annotations, &pod, &choices)?;
        Ok(Self {
            name: name::of(&annotations),
            rootfs,
            annotations,
            hooks,
            process,
            container,
            served: mounts.served,
            vm,
            guest: operator.guest,
            network: namespace(linux, LinuxNamespaceType::Network).flatten(),
            uts: namespace(linux, LinuxNamespaceType::Uts).flatten(),
            cgroup: cgroup.map(Cgroup::parse).transpose()?,
            on_host: limits.on_host,
            runs_once,
            is_sandbox: pod.is_sandbox,
        })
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

#[cfg(test)]
mod tests;
