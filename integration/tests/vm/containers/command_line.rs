//! What engines rely on, short of a VM.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use integration::{built, cryptvmm, stdout_of};
use serde_json::{Value, json};

use crate::assert_refused;

#[test]
fn under_its_other_name_it_answers_as_runc_does() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("cryptvmm-oci");
    symlink(&built().binary, &program).unwrap();
    let oci = |arguments: &[&str]| {
        let mut command = Command::new(&program);
        command.args([
            "--root=state",
            "--systemd-cgroup",
            "--log=log",
            "--log-format=json",
        ]);
        command.args(arguments).current_dir(&folder);
        command
    };
    assert!(stdout_of(&mut oci(&["--version"])).contains("\nspec: 1."));
    let features: Value = serde_json::from_str(&stdout_of(&mut oci(&["features"]))).unwrap();
    assert_eq!(features["linux"]["seccomp"]["enabled"], true);
    assert_eq!(stdout_of(&mut oci(&["list", "--format", "json"])), "[]\n");
    stdout_of(&mut oci(&["delete", "--force", "absent"]));
    for command in [
        "state", "start", "kill", "delete", "pause", "resume", "ps", "exec",
    ] {
        assert_refused(&mut oci(&[command, "absent"]), 1, &["does not exist"]);
    }
    assert_refused(
        &mut oci(&["state", "../up"]),
        1,
        &["cannot be a container's id"],
    );
    assert_refused(&mut oci(&["kill", "absent", "LOUD"]), 2, &["not a signal"]);
    assert_refused(
        &mut oci(&["create", "--preserve-fds=1", "a"]),
        2,
        &["descriptors"],
    );
    assert_refused(
        &mut oci(&["update", "--resources", "-", "a"]),
        1,
        &["not available"],
    );
    assert_refused(&mut oci(&["create", "a"]), 1, &["config.json"]);

    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "."},
        "process": {"args": ["x"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "mounts": [{"destination": "/a \"b\"", "type": "bind", "source": "config.json"}],
        "linux": {"namespaces": [{"type": "network"}, {"type": "pid"}, {"type": "ipc"}]},
    });
    fs::write(folder.path().join("config.json"), spec.to_string()).unwrap();
    assert_refused(&mut oci(&["create", "a"]), 1, &["writable"]);
    assert!(!folder.path().join("state").exists());
    // containerd shows the last error of this file.
    let log = fs::read_to_string(folder.path().join("log")).unwrap();
    let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert!(last["level"] == "error" && last["msg"].as_str().unwrap().contains("/a \"b\""));
}

#[test]
fn ctl_names_a_container_that_it_cannot_find() {
    let mut ctl = cryptvmm(&["ctl", "--container=no-such-id", "status"]);
    assert_refused(&mut ctl, 1, &["no running container", "no-such-id"]);
}
