//! The name that a container has in its engine. The runtime specification has only its id.

use std::collections::BTreeMap;
use std::os::unix::process::parent_id;
use std::path::Path;

use oci_spec::runtime::Mount;
use serde_json::Value;

pub(super) fn of(annotations: &BTreeMap<String, String>, mounts: &[Mount]) -> Option<String> {
    let get = |name: &str| annotations.get(name).cloned();
    let in_a_pod =
        get("io.kubernetes.cri.sandbox-name").zip(get("io.kubernetes.cri.container-name"));
    let in_a_pod = in_a_pod.map(|(pod, container)| format!("{pod}/{container}"));
    let name = in_a_pod.or_else(|| get("nerdctl/name"));
    name.or_else(|| from_docker(mounts)).or_else(|| {
        let parent = std::fs::read(format!("/proc/{}/cmdline", parent_id())).ok()?;
        from_conmon(&String::from_utf8_lossy(&parent))
    })
}

/// Docker keeps its record of a container beside the file with its host name.
fn from_docker(mounts: &[Mount]) -> Option<String> {
    let is_hostname = |it: &&Mount| it.destination() == Path::new("/etc/hostname");
    let file = mounts.iter().find(is_hostname)?.source().as_ref()?;
    let record: Value = super::read_json(&file.with_file_name("config.v2.json")).ok()?;
    Some(record["Name"].as_str()?.trim_start_matches('/').into())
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
