//! A restored guest has the disks that it was saved with, or copies of them.

use std::fs;

use integration::{Guest, cryptvmm, in_lab, sh, stdout_of, tiny};
use serde_json::json;

use crate::assert_refused;
use crate::devices::ctl;
use crate::encrypted_disks::create;
use crate::firecracker::{RESUME, with};
use crate::life::restored;
use crate::plain_disks::{START, configured};
use crate::snapshots::{assert_intact, files, filled, loader, save};

const WRITE: &str = "echo new | dd conv=notrunc,fsync 2>&1";

fn save_with(disk: &str) {
    let mut vm = filled(&["--disk", disk]);
    for action in [&["pause"][..], &["snapshot", "saved"], &["wipe"]] {
        stdout_of(&mut ctl(&vm, action));
    }
    vm.wait();
}

#[track_caller]
fn refuses(arguments: &[&str], words: &[&str]) {
    let mut run = cryptvmm(&["run", "--restore=saved", "--identity=identity"]);
    assert_refused(run.args(arguments), 1, words);
}

#[test]
#[ignore = "test-lab"]
fn a_disk_that_has_changed_since_the_snapshot_is_refused() {
    in_lab(|| {
        std::env::set_current_dir("/run").unwrap();
        sh("truncate -s 17M disk larger; truncate -s +1M larger; truncate -s 1M smaller");
        save_with("disk");
        create(
            "luks",
            &["--size=1M", "--to", sh("age-keygen -y identity").trim()],
        );
        sh("cp disk copy; cp -p disk kept; ln disk link; chmod 600 disk");
        assert_intact(&mut restored(&[]));

        sh(&format!("{WRITE} of=disk"));
        refuses(&[], &["disk disk: it has been written"]);
        refuses(&["--disk=link"], &["disk link: it has been written"]);
        refuses(&["--disk=smaller"], &["1048576 bytes, and had 17825792"]);
        refuses(&["--disk=larger"], &["and had 17825792"]);
        refuses(&["--disk=luks"], &["is encrypted", "FILE,plain"]);
        assert_intact(&mut restored(&["--disk=copy"]));
        sh("mv copy disk");
        refuses(&[], &["disk disk: it is not the file"]);
        sh("cp --remove-destination smaller disk");
        refuses(&[], &["disk disk: it has 1048576 bytes"]);
        sh("mv kept disk");
        assert_intact(&mut restored(&[]));

        save_with("luks,plain");
        let mut vm = restored(&[]);
        assert_intact(&mut vm);
        assert_eq!(vm.status().disk_keys, 0);
        drop(vm);

        let device = sh("losetup --find --show larger");
        save_with(device.trim());
        assert_intact(&mut restored(&[]));
        sh(&format!("{WRITE} of={device}"));
        refuses(&[], &["has been written"]);
        launchers_copy_and_relink();
    });
}

fn launchers_copy_and_relink() {
    fs::write("tiny", tiny::kernel()).unwrap();
    let lock_to = format!("--lock-to={}", sh("age-keygen -y identity").trim());
    create("ours", &["--size=1M", &lock_to.replace("lock-", "")]);
    let source = configured(Guest::firecracker(&[&lock_to]).start().serving(), "disk");
    source.ask("PUT /actions", START);
    save(&source, "");
    drop(source);
    let (load, at_once) = ("PUT /snapshot/load", with(files(""), "resume_vm", true));
    sh("mv disk original; truncate -s 20M stub");
    for relink in ["ln original disk", "cp original disk", "ln -s stub disk"] {
        sh(&format!("rm -f disk; {relink}"));
        loader(&[]).ask(load, &at_once);
    }

    // What happens between a load and the resume counts too, also in a snapshot of the clone.
    let clone = loader(&[&lock_to]);
    sh("ln -f original disk");
    clone.ask(load, files(""));
    sh(&format!("{WRITE} of=original"));
    clone.ask("PUT /snapshot/create", files("second-"));
    let second = with(files("second-"), "resume_vm", true);
    loader(&[]).refuses(load, second, "has been written");
    for (file, words) in [
        ("original", "has been written"),
        ("smaller", "and had"),
        ("ours", "is encrypted"),
    ] {
        sh(&format!("ln -sf {file} disk"));
        clone.refuses("PATCH /vm", RESUME, words);
    }
    clone.ask(
        "PATCH /drives/a",
        json!({"drive_id": "a", "path_on_host": "smaller"}),
    );
    clone.ask("PATCH /vm", RESUME);
}
