//! What images of the lab's RAM and of its disk hold of a container's secret.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use audit::Found;
use integration::containers::{RUN, import, install_engines, once_up, with_engines};
use integration::{observe_in_lab, role, sh};

use super::{assert_nothing_is_left, make_volume};

const CLEAR: usize = 2048;
/// Of the secret, in each of three places.
const PAGES: usize = 3072;

/// A command that prints the secret of `seed`. Only the container and the observer run it.
fn secret(seed: &str) -> String {
    format!("echo {seed} | md5sum | cut -c-31")
}

fn write_secret(seed: &str, files: &str) -> String {
    format!(
        "yes $({}) | head -c {} | tee {files} >/dev/null; sync",
        secret(seed),
        PAGES * 4096
    )
}

#[test]
#[ignore = "test-full"]
fn a_secret_is_within_clear_and_nowhere_once_locked_or_killed() {
    if role().is_some() {
        return inside();
    }
    let mut seen = BTreeMap::new();
    let with_a_disk = |lab: &mut lab::Lab| {
        with_engines(lab);
        lab.modules.push("ext4".into());
    };
    observe_in_lab(with_a_disk, |label, ram, folder| {
        let pattern = sh(&secret(if label == "crun" { "control" } else { "ours" }));
        let scan =
            |image: &Path| audit::scan(File::open(image).unwrap(), pattern.as_bytes()).unwrap();
        seen.insert(label.to_owned(), (scan(ram), scan(&folder.join("disk"))));
    });
    println!("{seen:#?}");
    let nothing = Found::default();
    for label in ["running", "unlocked"] {
        let (ram, disk) = seen[label];
        assert!(ram.pages > 0 && ram.pages + ram.fragments <= CLEAR && disk == nothing);
    }
    assert_eq!([seen["locked"], seen["killed"]], [(nothing, nothing); 2]);
    assert!(seen["crun"].0.pages >= PAGES && seen["crun"].1.pages >= PAGES);
}

fn inside() {
    install_engines();
    // The engine's storage, the scratch disk and the volume are all on one disk of the lab.
    sh(
        "truncate -s 1G disk; mkfs.ext4 -q disk; mkdir /run/disk; mount -o loop disk /run/disk
        for folder in /var/tmp /var/lib/containers /var/lib/cryptvmm/volumes; do
            mount --bind \"$(mktemp -d -p /run/disk)\" $folder
        done",
    );
    import("busybox", &[]);
    let recipient = make_volume();
    let image = |label| {
        sh("sync; sync disk");
        lab::request_image(label).unwrap();
    };
    let files = "/file /dev/shm/file /data/file";
    let settings = [
        format!("clear_pages={CLEAR}"),
        format!("lock_to={recipient}"),
        "volume.data=/data".into(),
        "ephemeral=/".into(),
        "seal_idle_after=off".into(),
    ];
    let flags = settings
        .map(|setting| format!("--annotation cryptvmm.{setting}"))
        .join(" ");
    let script = format!(
        "{}; echo written; exec sleep 9999",
        write_secret("ours", files)
    );
    let id = sh(&format!(
        "{RUN} -d --name box {flags} busybox sh -c '{script}'"
    ));
    once_up("box", "podman logs box | grep written");
    // Reading leaves some of it in Clear.
    let check = || {
        let sums = sh(&format!(
            "podman exec box md5sum {files} | cut -c-32 | uniq -c"
        ));
        assert!(sums.trim().starts_with("3 "), "{sums}");
        sums
    };
    let sums = check();
    image("running");
    let ctl = format!("cryptvmm ctl --container {}", id.trim());
    sh(&format!("{ctl} lock"));
    image("locked");
    sh(&format!("{ctl} unlock --identity /run/key"));
    assert_eq!(check(), sums);
    image("unlocked");
    sh("kill -KILL $(podman inspect -f '{{.State.Pid}}' box); podman wait box; podman rm box");
    assert_nothing_is_left();
    image("killed");

    sh(&format!(
        "podman run busybox sh -c '{}'",
        write_secret("control", "/file")
    ));
    image("crun");
}
