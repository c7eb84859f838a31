//! podman's everyday commands and flags, under crun and under us, on an image with every kind of
//! file. Each is the same, is refused, or is a difference of the engine's that the manual names.

use std::fs;
use std::path::Path;
use std::process::Command;

use integration::containers::{image, install_engines, set_up_host, with_engines};
use integration::exec::compile;
use integration::{built, role, run_in_lab, sh, stdout_of};
use serde_json::json;

use super::{assert_nothing_is_left, outcome, without_thrashing};

const RUNTIMES: [&str; 2] = ["crun", "cryptvmm-oci"];
const MANUAL: &str = include_str!("../../../../../docs/containers.md");
/// The commands that our runtime has been given.
const CALLS: &str = "/run/calls";
const PRELUDE: &str = r#"set -e
podman() { command podman --runtime "$RUNTIME" "$@"; }
await() { until podman logs "$1" 2>&1 | grep -qx "$2"; do test "$(podman inspect -f '{{.State.Running}}' "$1")" = true; done; }
"#;

fn with_files_in_lab(body: impl FnOnce()) {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            with_engines(lab);
            lab.modules.push("loop".into());
            compile(&lab.folder, "describe", &["-static", "-s"]);
        });
    }
    install_engines();
    make_files();
    sh(&format!(
        "cp -a {} /run/image; cp -a /run/files /run/image; cp describe /run/image/bin
        mkdir /run/image/covered; echo covered >/run/image/covered/file
        tar -C /run/image --xattrs --xattrs-include='*' -cf /run/image.tar .
        podman import -q /run/image.tar files; echo FILED=yes >/run/env",
        image("busybox").display()
    ));
    body();
    assert_nothing_is_left();
}

fn make_files() {
    fs::create_dir("/run/files").unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", include_str!("files.sh"), "files.sh"]);
    stdout_of(
        shell
            .arg(fs::canonicalize("describe").unwrap())
            .current_dir("/run/files"),
    );
    // The owner, the user 33, the group, the mask and others, each with its permissions.
    let entries =
        [(1, 6), (2, 4), (4, 0), (16, 4), (32, 0)].map(|(tag, may)| [tag, 0, may, 0, 33, 0, 0, 0]);
    let acl = [&[2, 0, 0, 0], entries.as_flattened()].concat();
    let dac_override = [0x0200_0001_u32, 2, 0, 0, 0].map(u32::to_le_bytes).concat();
    for (file, name, value) in [
        ("file", "user.note", &b"kept"[..]),
        ("file", "user.empty", b""),
        ("long", "user.long", &[0xfe; 2000]),
        ("folder", "user.on-a-folder", b"\0\n"),
        ("shared", "system.posix_acl_access", &acl),
        ("folder/deep", "system.posix_acl_default", &acl),
        ("capable", "security.capability", &dac_override),
    ] {
        xattr::set(Path::new("/run/files").join(file), name, value).unwrap();
    }
}

fn rows(table: &str) -> impl Iterator<Item = [&str; 3]> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| Vec::from_iter(line.split(" :: ")).try_into().expect(line))
}

fn under(runtime: &str, script: &str) -> (i32, String, String) {
    let (status, output, said) = outcome(&format!("RUNTIME={runtime}; {PRELUDE}{script}"));
    // A terminal mixes the runtime's messages into the output.
    (status, without_thrashing(&output), said)
}

#[test]
#[ignore = "test-full"]
fn each_flag_of_run_gives_the_container_what_crun_gives_it() {
    with_files_in_lab(|| {
        let hangup = json!([{"index": 1, "value": 1, "op": "SCMP_CMP_EQ"}]);
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 38},
            {"names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": hangup},
        ]});
        fs::write("/run/seccomp.json", profile.to_string()).unwrap();
        sh("printf hidden | podman secret create word -");

        let mut faults = Vec::new();
        for container in include_str!("flags.txt").split("\n\n") {
            let rows: Vec<_> = rows(container).collect();
            let flags = rows.iter().map(|[flags, ..]| *flags).collect::<Vec<_>>();
            let probes = rows
                .iter()
                .map(|[_, probe, _]| format!("({probe}) 2>&1; echo \"$? @@\"\n"));
            fs::write("/run/probes", String::from_iter(probes)).unwrap();
            let run = format!(
                "podman run --rm {} files sh -c \"$(cat /run/probes)\"",
                flags.join(" ")
            );
            let [theirs, ours] = RUNTIMES.map(|runtime| {
                let (status, output, said) = under(runtime, &run);
                let outputs: Vec<_> = output.split("@@").map(String::from).collect();
                assert!(
                    status == 0 && outputs.len() > rows.len(),
                    "{runtime}: {output}{said}"
                );
                outputs
            });
            for (([flags, probe, part], theirs), ours) in rows.iter().zip(theirs).zip(ours) {
                if theirs != ours || !theirs.contains(part) {
                    faults.push(format!("{flags}: {probe}\ncrun: {theirs}\nours: {ours}"));
                }
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    });
}

/// What the rows of `commands.txt` use, and a runtime that keeps a list of its calls.
fn prepare_commands() {
    let binary = built().binary.display();
    let wrapper = format!("#!/bin/sh\necho \"$*\" >>{CALLS}\nexec '{binary}' oci \"$@\"\n");
    fs::write("/run/wrapper", wrapper).unwrap();
    sh(
        "install /run/wrapper /usr/bin/cryptvmm-oci; mkdir /run/out /run/build
        printf 'FROM files\\nRUN echo made >/made\\n' >/run/build/Containerfile
        podman import -q --change 'VOLUME /data' /run/image.tar with-volume
        echo host >/etc/only-here",
    );
}

#[test]
#[ignore = "test-full"]
fn each_command_is_the_same_as_under_crun_or_refused_or_named_in_the_manual() {
    with_files_in_lab(|| {
        set_up_host();
        prepare_commands();
        let rows: Vec<_> = rows(include_str!("commands.txt")).collect();
        let [theirs, ours] = RUNTIMES.map(|runtime| {
            sh("podman network create --subnet 10.99.0.0/24 --disable-dns second");
            let run = |[_, _, script]: &[&str; 3]| {
                fs::write(CALLS, "").unwrap();
                (under(runtime, script), fs::read_to_string(CALLS).unwrap())
            };
            let outcomes: Vec<_> = rows.iter().map(run).collect();
            sh("podman pod rm -af -t 0; podman rm -af -t 0; podman network rm second");
            outcomes
        });
        assert_eq!(sh("cat /etc/only-here"), "host\n");

        let (_, table) = MANUAL.split_once("## What the engine cannot see").unwrap();
        let (table, _) = table.split_once("\n## ").unwrap();
        let mut faults = Vec::new();
        for (([kind, name, _], (theirs, _)), (ours, calls)) in rows.iter().zip(theirs).zip(ours) {
            let is_same = (ours.0, &ours.1) == (theirs.0, &theirs.1);
            // An engine asks for the state, and pauses, around its own work.
            let is_aside = |call: &str| {
                ["state", "pause", "resume"]
                    .iter()
                    .any(|it| call.contains(it))
            };
            let holds = match kind.split_once(' ').unwrap_or((kind, "")) {
                ("same", _) => is_same,
                ("refused", words) => {
                    ours.0 != 0 && format!("{}{}", ours.1, ours.2).contains(words)
                }
                ("engine", _) => {
                    !is_same && calls.lines().all(is_aside) && table.contains(&format!("`{name}`"))
                }
                _ => false,
            };
            if theirs.0 != 0 || !holds {
                faults.push(format!(
                    "{kind}: {name}\ncrun: {theirs:?}\nours: {ours:?}\n{calls}"
                ));
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    });
}
