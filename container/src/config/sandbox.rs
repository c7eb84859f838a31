//! What a container that shares its pod's VM learns from the pod's sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::pod::Pod;
use super::resources::Limits;
use super::sharing::owner_of;
use crate::cgroup::Cgroup;
use crate::error::Result;
use crate::store::{self, PROXY_LOCK};

/// The sum of the limits of those of the pod's containers that have one, as containerd gives it.
const MEMORY: &str = "io.kubernetes.cri.sandbox-memory";
const QUOTA: &str = "io.kubernetes.cri.sandbox-cpu-quota";
const PERIOD: &str = "io.kubernetes.cri.sandbox-cpu-period";

/// A container's place in a pod.
pub(crate) struct InPod {
    /// The id of the folder of the pod's VM.
    pub(crate) folder: String,
    pub(crate) name: String,
    /// The sandbox's process, if the VM is to last as long as that.
    pub(crate) keeper: Option<Pid>,
    /// The sandbox's cgroup, which the VM joins.
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) sysctls: Vec<(String, String)>,
    /// What the containers are known to need, in bytes. If that is all, with the most that the host gives the pod.
    pub(super) memory: (usize, Option<usize>),
    pub(super) cpus: Option<usize>,
}

impl InPod {
    /// `root` has the containers' state. The sandbox may be another runtime's, and then tells less.
    pub(super) fn find(pod: &Pod, network: &Path, limits: &Limits, root: &Path) -> Result<Self> {
        let mut all = store::all_known(root).filter(|(folder, _)| folder.is_held(PROXY_LOCK));
        let is_it = |state: &store::State| {
            owner_of(network) == Pid::from_raw(state.pid)
                || pod.sandbox_id.as_ref() == Some(&state.id)
        };
        let ours = all
            .find(|(_, record)| is_it(&record.state))
            .map(|(_, it)| it.state);
        let pid = ours.as_ref().and_then(|it| Pid::from_raw(it.pid));
        let cgroup = pid.or(owner_of(network)).and_then(Cgroup::of_process);
        let (bundle, said): (Option<PathBuf>, BTreeMap<_, _>) = ours
            .map(|it| (Some(it.bundle), it.annotations))
            .unwrap_or_default();
        let number = |name| said.get(name)?.parse::<usize>().ok().filter(|&it| it > 0);
        let room = number(MEMORY).and(cgroup.as_ref().and_then(Cgroup::parents_memory));
        let spec = bundle.as_deref().map(super::read_spec).transpose()?;
        let cpus = number(QUOTA).zip(number(PERIOD));
        // podman tells a pod's name only as its host name.
        let host_name = spec.as_ref().and_then(|it| it.hostname().clone());
        let name = host_name.filter(|it| pod.is_podmans && !it.is_empty());
        Ok(Self {
            folder: store::folder_of_pod(network)?,
            name: name.unwrap_or(pod.name.clone()),
            keeper: pid.filter(|_| pod.is_kubernetes),
            sysctls: spec
                .and_then(|it| it.linux().as_ref().map(super::sysctls))
                .unwrap_or_default(),
            memory: (number(MEMORY).max(limits.memory).unwrap_or(0), room),
            cpus: cpus
                .map(|(quota, period)| quota.div_ceil(period))
                .max(limits.cpus),
            cgroup,
        })
    }
}
