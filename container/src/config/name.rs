//! The name that a container has in its engine. The runtime specification has only its id.

use std::collections::BTreeMap;
use std::os::unix::process::parent_id;

pub(super) fn of(annotations: &BTreeMap<String, String>) -> Option<String> {
    let get = |name: &str| annotations.get(name).cloned();
    let in_a_pod = get("io.kubernetes.cri.sandbox-name");
    in_a_pod.or_else(|| get("nerdctl/name")).or_else(|| {
        let parent = std::fs::read(format!("/proc/{}/cmdline", parent_id())).ok()?;
        from_conmon(&String::from_utf8_lossy(&parent))
    })
}

/// podman tells only conmon, which starts the runtime.
fn from_conmon(command_line: &str) -> Option<String> {
    let mut words = command_line.split('\0');
    words.next().filter(|program| program.ends_with("conmon"))?;
    words
        .skip_while(|&word| word != "-n")
        .nth(1)
        .map(Into::into)
}
