//! What the runtime can do, in the specification's words.

use serde_json::{Value, json};

use super::mounts::{COPY_UP, FLAGS, WITHOUT_EFFECT};
use super::process::CAPABILITIES;
use crate::store::OCI_VERSION;

/// The specification's features document.
pub fn features() -> Value {
    let flags = FLAGS.iter().flat_map(|&(_, on, off)| [on, off]);
    let options: Vec<_> = flags.chain(WITHOUT_EFFECT).chain([COPY_UP]).collect();
    let capabilities: Vec<_> = CAPABILITIES
        .split(' ')
        .map(|name| format!("CAP_{name}"))
        .collect();
    let absent = json!({"enabled": false});
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "poststart", "poststop"],
        "mountOptions": options,
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "uts"],
            "capabilities": capabilities,
            "cgroup": {"v1": false, "v2": true, "systemd": true, "systemdUser": false, "rdma": false},
            "seccomp": {"enabled": true, "archs": ["SCMP_ARCH_X86", "SCMP_ARCH_X86_64"]},
            "apparmor": absent,
            "selinux": absent,
            "intelRdt": absent,
        },
        "annotations": {"cryptvmm.version": env!("CARGO_PKG_VERSION")},
    })
}
