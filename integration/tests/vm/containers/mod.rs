//! The OCI runtime: by its own command line, and under podman and containerd.

mod command_line;
mod containerd;
mod crashes;
mod differential;
mod docker;
mod dumps;
mod failures;
mod guide;
mod kept;
mod kubernetes;
mod lifecycle;
mod locks;
mod network;
mod podman;
mod pods;
mod shared_vm;

use std::fs;
use std::process::Command;

use integration::containers::{install_engines, set_operators_file, set_up_host, with_engines};
use integration::{eventually, role, run_in_lab, sh};
use serde_json::json;

/// Runs `body` in a lab that has the engines.
fn with_engines_in_lab(body: impl FnOnce()) {
    if role().is_none() {
        return run_in_lab("lab", with_engines);
    }
    install_engines();
    body();
    assert_nothing_is_left();
}

/// The same on a host that is set up and unlocked.
fn on_a_set_up_host(body: impl FnOnce()) {
    with_engines_in_lab(|| {
        set_up_host();
        body();
    });
}

/// Makes the volume `data`, and returns the recipient of the identity `/run/key`, which opens it.
fn make_volume() -> String {
    let (folder, identity) = ("/var/lib/cryptvmm/volumes", "/run/key");
    let recipient = sh("age-keygen -o /run/key; age-keygen -y /run/key")
        .trim()
        .to_owned();
    sh(&format!(
        "cryptvmm disk create {folder}/data.img --size 160M --to {recipient}"
    ));
    set_operators_file(json!({"volumes": {"folder": folder, "identity": identity}}));
    recipient
}

/// A script's exit status, its stdout, and its stderr without the warning that a slow host causes.
fn outcome(script: &str) -> (i32, String, String) {
    let output = Command::new("sh").args(["-c", script]).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (
        output.status.code().unwrap(),
        stdout,
        without_thrashing(&stderr),
    )
}

#[track_caller]
fn assert_fails(script: &str, words: &str) {
    let (status, _, said) = outcome(script);
    assert!(status != 0 && said.contains(words), "{status}: {said}");
}

fn without_thrashing(text: &str) -> String {
    let lines = text.split_inclusive('\n');
    lines
        .filter(|line| !line.contains(integration::THRASHING))
        .collect()
}

/// The live processes of the runtime.
fn our_processes() -> Vec<String> {
    let is_ours = |pid: &String| {
        let program = fs::read_link(format!("/proc/{pid}/exe"));
        let is_keyring =
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(b"keyring\0"));
        program.is_ok_and(|program| program.ends_with("cryptvmm")) && !is_keyring
    };
    let names = fs::read_dir("/proc").unwrap().flatten();
    names
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(is_ours)
        .collect()
}

/// A tap needs a process, since none is persistent.
fn assert_nothing_is_left() {
    let files = "find /run/cryptvmm /run/cryptvmm-oci /run/containerd/runc/*/ -mindepth 1 2>/dev/null || true";
    eventually("the runtime's processes and files to go", || {
        (our_processes().is_empty() && sh(files).is_empty()).then_some(())
    });
}
