//! Turns a bundle and the operator's file into a [`Plan`], or refuses them. It changes nothing,
//! but claims the folders whose disks the plan counts on.

mod binds;
mod engines;
mod fate;
mod features;
mod for_files;
mod kubelet;
mod machine;
mod mounts;
mod name;
mod operator;
mod pod;
mod process;
mod resources;
mod sandbox;
mod seccomp;
mod sharing;
mod storage;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use container_protocol::{Container, Mount, Process};
use oci_spec::runtime::{Hooks, Linux, LinuxNamespaceType, Spec};
use serde::de::DeserializeOwned;
use vmm::{Export, VmConfig};

use crate::cgroup::Cgroup;
use crate::error::{Error, Result, refuse};
use crate::kept::{Claims, Kept};
use binds::Binder;
use fate::Fate;
pub use features::features;
pub(crate) use for_files::Purpose;
pub(crate) use mounts::MountPoint;
use operator::{Choices, Operator};
use pod::Pod;
pub(crate) use process::for_exec;
pub use process::{Changes, parse_signal};
use sandbox::InPod;
pub(crate) use sharing::HOST_NETWORK;
use sharing::namespace;
use storage::Storage;

/// All that is needed to run a container.
pub(crate) struct Plan {
    /// What its engine calls it, if that can be found out.
    pub(crate) name: Option<String>,
    pub(crate) rootfs: PathBuf,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) hooks: Hooks,
    pub(crate) process: Process,
    /// Without its id and its devices.
    pub(crate) container: Container,
    /// The name on the served disk, and the host's path, of each mount that is there.
    pub(crate) served: Vec<(String, PathBuf)>,
    /// The disks that outlast the VM.
    pub(crate) kept: Vec<Kept>,
    /// In bytes, if it has a scratch disk.
    pub(crate) scratch_size: Option<u64>,
    pub(crate) exports: Vec<Export>,
    pub(crate) mount_points: Vec<MountPoint>,
    /// The served name, and the host's path, of the file in which the kubelet looks for a termination message.
    pub(crate) last_words: Option<(String, PathBuf)>,
    /// Whether the VM takes over the interfaces that its process has.
    pub(crate) has_network: bool,
    /// Without its kernel and its network. In a pod, that of the first container to start is used.
    pub(crate) vm: VmConfig,
    /// The pod whose VM it shares.
    pub(crate) pod: Option<InPod>,
    /// What it asks of that VM: its annotations for it, and its limit on memory.
    asks: (BTreeMap<String, String>, Option<usize>),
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
    pub(crate) is_kubernetes: bool,
    pub(crate) is_podmans: bool,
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
    pub(crate) fn new(
        bundle: &Path,
        operator: Option<&Path>,
        mut claims: Claims,
    ) -> Result<(Self, Claims)> {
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
        let (fate, read_only) = (
            Fate::of(bundle, &annotations, &pod, &choices)?,
            root.readonly().unwrap_or(false),
        );
        let limits = resources::plan(linux.resources().as_ref())?;
        let find = |network: PathBuf| InPod::find(&pod, &network, &limits, &claims.root);
        let in_pod = sharing::pods_network(linux, &pod).map(find).transpose()?;
        claims.pod = in_pod.as_ref().map(|it| it.folder.clone());
        let shares = |kind| in_pod.is_some() && namespace(linux, kind).flatten().is_some();
        let (mut storage, process) = (Storage::new(claims), process::convert(process)?);
        let (mut mounts, mut mount_points) = Default::default();
        if !pod.is_sandbox {
            let is_kept = !read_only && !fate.lets_go("/".as_ref(), None)?;
            storage.needs_scratch = !read_only && !is_kept;
            storage.add_layer(&rootfs, is_kept)?;
            let asked = mounts::read(
                spec.mounts().as_deref().unwrap_or_default(),
                bundle,
                &choices,
            )?;
            let written = mounts::written(&asked);
            let binder = Binder {
                rootfs: &rootfs,
                user: process.uid,
                choices: &choices,
                fate: &fate,
                written,
                is_kubernetes: pod.is_kubernetes,
                shares_ipc: shares(LinuxNamespaceType::Ipc),
                has_lasting_vm: in_pod.as_ref().is_some_and(|it| it.keeper.is_some()),
            };
            (mounts, mount_points) = mounts::plan(&asked, &binder, &mut storage)?;
        }
        if pod.is_kubernetes && storage.layer.is_some() {
            // Whoever can make a pod could have the keyring open any disk that they have a copy of.
            return refuse("the image has an encrypted layer, which a pod may not open");
        }
        if !pod.exists() {
            check_places(&annotations, &choices, &mounts)?;
        }
        let vm = machine::plan(&limits, &choices, &operator, &storage, in_pod.as_ref())?;
        let scratch_size = storage.scratch_size(&choices)?;
        let cgroup = linux.cgroups_path().as_deref();
        let cgroup = cgroup.filter(|path| !path.as_os_str().is_empty());
        let cgroup = cgroup.map(Cgroup::parse).transpose()?;
        let cgroup = match in_pod.is_some() && pod.is_containerds {
            true => cgroup.map(Cgroup::under_another_name),
            false => cgroup,
        };
        let filter = linux.seccomp().as_ref().map(seccomp::compile);
        let paths = |list: &Option<Vec<String>>| list.iter().flatten().map(Into::into).collect();
        let container = Container {
            hostname: spec.hostname().clone().unwrap_or_default(),
            domainname: spec.domainname().clone(),
            read_only,
            layer: storage.layer,
            volumes: storage.volumes,
            mounts,
            output: choices.output.clone(),
            shares_ipc: shares(LinuxNamespaceType::Ipc),
            shares_pids: shares(LinuxNamespaceType::Pid),
            nodes: sharing::devices(linux)?,
            masked_paths: paths(linux.masked_paths()),
            read_only_paths: paths(linux.readonly_paths()),
            sysctls: sysctls(linux),
            limits: limits.in_guest,
            seccomp: filter.transpose()?.unwrap_or_default(),
            ..Container::default()
        };
        let plan = Self {
            name: name::of(&annotations, spec.mounts().as_deref().unwrap_or_default()),
            rootfs,
            annotations,
            hooks,
            process,
            container,
            served: storage.served,
            kept: storage.kept,
            scratch_size,
            exports: storage.exports,
            pod: in_pod,
            asks: (choices.for_the_vm.clone(), limits.memory),
            is_kubernetes: pod.is_kubernetes,
            is_podmans: pod.is_podmans,
            mount_points,
            last_words: storage.last_words,
            has_network: true,
            vm,
            guest: operator.guest,
            network: namespace(linux, LinuxNamespaceType::Network).flatten(),
            uts: namespace(linux, LinuxNamespaceType::Uts).flatten(),
            cgroup,
            on_host: limits.on_host,
            runs_once: fate.marker(),
            is_sandbox: pod.is_sandbox,
        };
        Ok((plan, storage.claims))
    }

    /// The file of each disk that outlasts the VM, and whether the container can write to it.
    pub(crate) fn disks(&self) -> Vec<(PathBuf, bool)> {
        self.kept
            .iter()
            .map(|it| (it.file.clone(), !it.read_only))
            .collect()
    }

    pub(crate) fn shared(&self) -> Vec<PathBuf> {
        self.exports.iter().map(|it| it.path.clone()).collect()
    }

    /// The container and its disks, without what another of its pod has done since the plan.
    pub(crate) fn as_of_now(&self) -> (Container, Vec<Kept>) {
        let (mut container, mut kept) = (self.container.clone(), self.kept.clone());
        for volume in &mut container.volumes {
            let disk = &mut kept[volume.disk];
            if disk.look_again() {
                volume.filling = None;
            }
            if self.is_kubernetes && volume.grows {
                volume.group = disk.look_for_a_group();
            }
        }
        (container, kept)
    }

    /// Refuses a container that asks for another VM than the one that the `first` of its pod has made.
    pub(crate) fn check_fits(&self, first: &Self) -> Result<()> {
        let (settings, memory) = &self.asks;
        let differs = |(name, value): &(&String, &String)| first.asks.0.get(*name) != Some(value);
        if let Some((name, _)) = settings.iter().find(differs) {
            refuse(format_args!(
                "cryptvmm.{name} is for the pod's whole VM, which another container has started without this \
                 value. Give it to the pod's first container."
            ))
        } else if memory.is_some_and(|limit| limit > first.vm.memory) {
            refuse(format_args!(
                "this container's limit on memory is more than the {} MiB of its pod's VM. Give \
                 cryptvmm.memory to the pod's first container.",
                first.vm.memory >> 20
            ))
        } else {
            Ok(())
        }
    }
}

/// Catches a misspelt place. A pod's annotations and the operator's defaults are for many containers.
fn check_places(
    annotations: &BTreeMap<String, String>,
    choices: &Choices,
    mounts: &[Mount],
) -> Result<()> {
    let misspelt = |name: &str, places: &[PathBuf]| {
        let is_missing = |place: &&PathBuf| {
            place.parent().is_some() && mounts.iter().all(|it| it.destination != **place)
        };
        let place = places
            .iter()
            .find(is_missing)
            .filter(|_| annotations.contains_key(name))?;
        Some(format!("{name} names {place:?}, where nothing is mounted"))
    };
    // An image may have lost a VOLUME since the command was written, and nothing is lost by it.
    misspelt("cryptvmm.ephemeral", &choices.ephemeral).inspect(|words| tracing::warn!("{words}"));
    misspelt("cryptvmm.plaintext", &choices.plaintext).map_or(Ok(()), refuse)
}

fn sysctls(linux: &Linux) -> Vec<(String, String)> {
    linux.sysctl().iter().flatten().map(sysctl).collect()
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
