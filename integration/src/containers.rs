//! Container engines in the lab.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use lab::Lab;
use serde_json::{Value, json};

use crate::{built, eventually, sh, stdout_of};

/// The start of a command that runs a container under our runtime.
pub const RUN: &str = "podman --runtime cryptvmm-oci run";

/// Fetches the guest and the images, and lets `lab` find them.
pub fn with_images(lab: &mut Lab) {
    lab::container_images().expect("the images");
    let guest = images::container_guest(false).expect("the containers' guest");
    let cache = guest.folder().parent().expect("the cache");
    lab.environment
        .push(("CRYPTVMM_CACHE".into(), cache.into()));
}

/// The same, with the engines.
pub fn with_engines(lab: &mut Lab) {
    with_images(lab);
    lab::engines().expect("the engines");
    lab.modules
        .extend(lab::ENGINE_MODULES.iter().map(|&name| name.into()));
    lab.memory_mib = 3072;
}

/// The root file system `name`.
pub fn image(name: &str) -> PathBuf {
    lab::container_images().expect("the images").join(name)
}

/// Inside the lab: installs the engines and the runtime.
pub fn install_engines() {
    assert!(fs::exists("/run/lab").expect("/run"), "only for the lab");
    let mut shell = Command::new("sh");
    shell.args(["-c", include_str!("engines.sh"), "engines.sh"]);
    stdout_of(
        shell
            .arg(lab::engines().expect("the engines"))
            .arg(&built().binary),
    );
    let names_the_runtime = include_str!("../../packaging/podman.conf");
    let file = "/etc/containers/containers.conf.d/cryptvmm.conf";
    fs::write(file, names_the_runtime).expect("podman's configuration");
    set_operators_file(json!({}));
}

/// Inside the lab: writes the operator's file.
pub fn set_operators_file(mut settings: Value) {
    // podman would not pass on the variable that names the cache.
    settings["guest"] = json!(images::container_guest(false).expect("the guest").folder());
    fs::write("/etc/cryptvmm/oci.json", settings.to_string()).expect("the operator's file");
}

/// Inside the lab: gives podman the image `name`, with these instructions of a Containerfile.
pub fn import(name: &str, instructions: &[&str]) {
    let mut shell = Command::new("sh");
    let script = r#"tar -C "$0" --owner=0 --group=0 -c . | podman import -q "$@""#;
    shell.args(["-ec", script]).arg(image(name));
    shell.args(instructions.iter().map(|line| format!("--change={line}")));
    stdout_of(shell.args(["-", name]));
}

/// The same, once `script` has changed a copy of the image, which is its working directory.
pub fn import_changed(name: &str, script: &str, instructions: &[&str]) {
    import_into("podman", name, script, instructions);
}

pub(crate) fn import_into(engine: &str, name: &str, script: &str, instructions: &[&str]) {
    let (copy, base) = (tempfile::tempdir_in("/run").expect("a folder"), image(name));
    let script = format!(
        r#"tar -C {base:?} --owner=0 --group=0 -c . | tar -x; {script}
        tar --numeric-owner -c . | {engine} import "$@""#
    );
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script, "sh"]).current_dir(&copy);
    shell.args(instructions.iter().map(|line| format!("--change={line}")));
    stdout_of(shell.args(["-", name]));
}

/// Inside the lab: sets the host up, for the operator whose identity is `/run/key`.
pub fn set_up_host() {
    assert!(fs::exists("/run/lab").expect("/run"), "only for the lab");
    // With no apt, the containers' kernel is given up on at once. The operator's file names one.
    sh("rm -f /usr/bin/apt-get /run/key; age-keygen -o /run/key
        cryptvmm setup --tap off --to $(age-keygen -y /run/key)");
}

/// Where podman keeps the volume `name`.
pub fn folder_of(name: &str) -> String {
    format!("/var/lib/containers/storage/volumes/{name}/_data")
}

/// Runs a script until it succeeds, while podman's container `name` runs, and returns its output.
#[track_caller]
pub fn once_up(name: &str, script: &str) -> String {
    eventually(script, || {
        let output = Command::new("sh")
            .args(["-ec", script])
            .output()
            .expect("sh");
        if !output.status.success() {
            let state = sh(&format!("podman inspect -f '{{{{.State.Status}}}}' {name}"));
            assert_eq!(
                state,
                "running\n",
                "{}",
                sh(&format!("podman logs {name} 2>&1"))
            );
        }
        (output.status.success()).then(|| String::from_utf8_lossy(&output.stdout).into())
    })
}
