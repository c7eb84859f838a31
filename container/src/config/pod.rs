//! What an engine's annotations say of a container's pod.

use std::collections::BTreeMap;

/// How containerd and CRI-O mark the container that only holds a pod's namespaces.
const SANDBOX_MARKS: [&str; 2] = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri-o.ContainerType",
];
/// podman 4 marks none, but its own has this command, which only waits for a signal.
const PODMANS_PAUSE: [&str; 2] = ["/catatonit", "-P"];
/// The same in Kubernetes' image for that, which podman takes as an `--infra-image`.
const PAUSE: [&str; 1] = ["/pause"];
/// Where containerd and CRI-O put a pod's Kubernetes namespace and its name.
const KUBERNETES_NAMES: [(&str, &str); 2] = [
    (
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.cri.sandbox-name",
    ),
    ("io.kubernetes.pod.namespace", "io.kubernetes.pod.name"),
];
/// CRI-O's, which podman uses too.
const SANDBOX_ID: &str = "io.kubernetes.cri-o.SandboxID";
const MANAGER: &str = "io.container.manager";

/// A container's pod, if it has one.
#[derive(Default)]
pub(super) struct Pod {
    /// `NAMESPACE/NAME` under Kubernetes, and `podman/ID` under podman. A pod can forge another
    /// engine's annotations but not its own engine's, so it is held to all the names that it has.
    pub(super) names: Vec<String>,
    /// For the operator.
    pub(super) name: String,
    pub(super) sandbox_id: Option<String>,
    /// A kubelet gives each start of a container a new layer. podman keeps it.
    pub(super) is_kubernetes: bool,
    pub(super) is_containerds: bool,
    pub(super) is_podmans: bool,
    pub(super) is_sandbox: bool,
}

impl Pod {
    pub(super) fn of(annotations: &BTreeMap<String, String>, command: &[String]) -> Self {
        let get = |name: &str| annotations.get(name).map(String::as_str);
        let is_podman = get(MANAGER) == Some("libpod");
        let in_cluster = |(space, name)| Some(format!("{}/{}", get(space)?, get(name)?));
        let mut names: Vec<_> = KUBERNETES_NAMES
            .into_iter()
            .filter_map(in_cluster)
            .collect();
        let is_kubernetes = !is_podman && SANDBOX_MARKS.into_iter().any(|it| get(it).is_some());
        if let Some(id) = get(SANDBOX_ID).filter(|_| is_podman) {
            names.push(format!("podman/{id}"));
        } else if is_kubernetes && names.is_empty() {
            names.push("/".into());
        }
        let is_marked = SANDBOX_MARKS
            .into_iter()
            .any(|it| get(it) == Some("sandbox"));
        let name = names.first().and_then(|it| it.split_once('/'));
        Self {
            name: name.unwrap_or_default().1.into(),
            sandbox_id: get(SANDBOX_ID).map(Into::into),
            names,
            is_kubernetes,
            is_podmans: is_podman,
            is_containerds: is_kubernetes && get(SANDBOX_MARKS[0]).is_some(),
            is_sandbox: is_marked || command == PODMANS_PAUSE || is_podman && command == PAUSE,
        }
    }

    pub(super) fn exists(&self) -> bool {
        !self.names.is_empty()
    }
}
