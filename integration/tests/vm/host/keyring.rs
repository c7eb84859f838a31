//! `setup`, and the keyring through crashes, damage and changes of its operators.

use std::process::{Command, Stdio};

use integration::signer::Daemon;
use integration::{Guest, Stream, eventually, in_lab, sh};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::{Program, assert_has, fails, prepare, said, states, works};
use crate::snapshots::assert_intact;

const TO_KEY: &str = "cryptvmm setup --to $(age-keygen -y /run/key)";
const TO_OTHER: &str = "cryptvmm setup --to $(age-keygen -y /run/other)";
const UNLOCK: &str = "cryptvmm unlock --identity /run/key";
/// The guest powers off at once.
const USE_DISK: &str = "echo p | cryptvmm run --kernel tiny --memory 25M --disk disk";
const FILES: &str =
    "find /etc /var/lib/cryptvmm /usr/local/bin -newer /run/other ! -type d 2>/dev/null | sort";

fn prepare_with_a_kernel() {
    prepare();
    std::fs::write("tiny", integration::tiny::kernel()).unwrap();
}

fn keyrings_process() -> i32 {
    let socket = std::os::unix::net::UnixStream::connect(control::host::Keyring::SOCKET);
    getsockopt(&socket.unwrap(), PeerCredentials).unwrap().pid()
}

#[test]
#[ignore = "test-lab"]
fn a_locked_host_opens_no_disk_and_no_mishap_loses_a_key() {
    in_lab(|| {
        prepare_with_a_kernel();
        setup_says_what_it_does_and_can_be_run_twice();
        sh(&format!(
            "cryptvmm disk create disk --size 1M; {USE_DISK}; cryptvmm lock"
        ));
        fails(USE_DISK, &["this host is locked", "cryptvmm unlock"]);
        works(TO_KEY, &["nothing to change", "set up, and locked"]);
        fails("cryptvmm unlock", &["--ssh HOST --identity FILE"]);
        let as_bob = "setpriv --reuid=bob --regid=bob --init-groups cryptvmm unlock";
        fails(as_bob, &["only root can unlock the host", "--sudo"]);
        // The operator's own identity opens it anywhere.
        sh(&format!(
            "{USE_DISK} --identity /run/key; {UNLOCK}; {USE_DISK}"
        ));

        let mut vm = Guest::tiny(&["--memory=25M", "--disk=disk", "--name=web"]).start();
        "wx".chars().for_each(|command| vm.order(command));
        sh(&format!("kill -9 {}", keyrings_process()));
        eventually("its end", || {
            (states() == "keyring=stopped web=running").then_some(())
        });
        assert_intact(&mut vm);
        damage_is_repaired();
        the_recipients_change_on_what_runs();
        assert_intact(&mut vm);

        fails("cryptvmm setup --undo", &["end these first: VM web"]);
        vm.send("p");
        vm.wait();
        sh(USE_DISK);
        works(
            "cryptvmm setup --undo",
            &["is kept as /var/lib/cryptvmm/identity.age."],
        );
        assert_eq!(states(), "keyring=none");
        let left = sh(&format!(
            "{FILES} | grep cryptvmm | grep -v identity.age || true; ls /sys/class/net"
        ));
        assert_eq!(left, "lo\n");
        sh(&format!("{USE_DISK} --identity /run/key"));
    });
}

fn setup_says_what_it_does_and_can_be_run_twice() {
    let before = sh(FILES);
    let planned = said(&format!("{TO_KEY} --user bob --dry-run"), false);
    assert_has(
        &planned,
        &[
            "This would",
            "add bob to the group kvm",
            "make tap0 for bob",
            "identity",
        ],
    );
    fails(
        "cryptvmm setup --to $(cat /run/key | tail -1)",
        &["that is a secret key"],
    );
    fails("cryptvmm setup </dev/null", &["--passphrase-file"]);
    assert_eq!(sh(FILES), before);
    works(
        &format!("{TO_KEY} --user bob"),
        &[
            "This will",
            "Back up /var/lib/cryptvmm/identity.age",
            "and unlocked",
        ],
    );
    let identity = sh("cat /var/lib/cryptvmm/identity.age");
    works(
        &format!("{TO_KEY} --user bob"),
        &["nothing to change", "and unlocked"],
    );
    works("cryptvmm unlock", &["nothing to unlock"]);
    fails(
        "echo word | cryptvmm setup --passphrase-file -",
        &["this host has recipients"],
    );
    assert_eq!(sh("cat /etc/cryptvmm/identity.age"), identity);
}

fn damage_is_repaired() {
    sh("echo noise >/var/lib/cryptvmm/identity.age; echo '{' >/etc/cryptvmm/recipients.json");
    fails(
        "cryptvmm exec true",
        &["recipients.json", "cryptvmm unlock"],
    );
    works("cryptvmm lock", &["VM web: locked"]);
    works(
        UNLOCK,
        &["identity.age was written again", "VM web: unlocked"],
    );
    sh("cmp /var/lib/cryptvmm/identity.age /etc/cryptvmm/identity.age; cryptvmm exec true");

    // The keyring then has the only copy of the key for disks.
    sh("rm /var/lib/cryptvmm/identity.age /etc/cryptvmm/identity.age");
    works("cryptvmm status", &["identity is lost"]);
    fails("cryptvmm setup", &["identity is lost"]);
    sh(&format!("{TO_KEY}; cryptvmm lock; {UNLOCK}"));
}

fn the_recipients_change_on_what_runs() {
    let mut program = Program::start("cryptvmm exec --");
    sh("cp -a /etc/cryptvmm /run/etc; mount -t tmpfs -o size=256k full /etc/cryptvmm; cp -a /run/etc/. /etc/cryptvmm
        cat /dev/zero >/etc/cryptvmm/filler || true");
    fails(TO_OTHER, &["No space left"]);
    sh(&format!(
        "umount /etc/cryptvmm; cryptvmm lock; {UNLOCK}; cryptvmm ctl --name web lock"
    ));
    fails(TO_OTHER, &["cannot be changed now", "VM web"]);
    sh(&format!("{UNLOCK}; {TO_OTHER}; cryptvmm lock"));

    fails(UNLOCK, &["not the identity of any"]);
    fails(
        "cryptvmm ctl --name web unlock --identity /run/key",
        &["not the identity"],
    );
    // Nor does the host's earlier identity, which that operator may have kept.
    sh("age -d -i /run/key /run/etc/identity.age >/run/earlier");
    fails(
        "cryptvmm ctl --name sh unlock --identity /run/earlier",
        &["not the identity"],
    );
    sh(
        "cryptvmm ctl --name web unlock --identity /run/other; cryptvmm unlock --identity /run/other",
    );
    program.assert_intact();
    drop(program.daemon.child.stdin.take());
    eventually("its end", || (!states().contains("sh=")).then_some(()));
}

#[test]
#[ignore = "test-lab"]
fn the_dead_man_locks_the_host_and_a_waiting_vm_starts_at_the_unlock() {
    in_lab(|| {
        prepare_with_a_kernel();
        fails("cryptvmm ping", &["not set up"]);
        sh(&format!("{TO_KEY}; cryptvmm disk create disk --size 1M"));
        fails("cryptvmm ping", &["needs no pings"]);
        let mut program = Program::start("cryptvmm exec --");
        works(
            "cryptvmm setup --lock-unless-pinged 1h; cryptvmm ping; cryptvmm status",
            &["With no ping it locks in"],
        );
        assert_eq!(states(), "keyring=unlocked sh=running");
        fails("cryptvmm lock; cryptvmm ping", &["this host is locked"]);
        sh(&format!(
            "{UNLOCK}; cryptvmm setup --lock-unless-pinged 1ms"
        ));
        eventually("the lock", || {
            (states() == "keyring=locked sh=locked").then_some(())
        });
        fails("cryptvmm ping", &["too late"]);

        let mut run = Command::new("sh");
        run.args(["-c", &format!("{USE_DISK} --wait-for-unlock")]);
        let mut vm = Daemon::start(run.stdout(Stdio::piped()));
        vm.messages.until("this host is locked");
        sh(&format!(
            "cryptvmm setup --lock-unless-pinged off; {UNLOCK}"
        ));
        Stream::collect(vm.child.stdout.take().unwrap()).until(">");
        assert!(vm.child.wait().unwrap().success());
        program.assert_intact();
    });
}

#[test]
#[ignore = "test-full"]
fn a_passphrase_serves_for_locks_disks_and_snapshots() {
    in_lab(|| {
        prepare_with_a_kernel();
        sh("printf '\\357\\273\\277open sesame\\r\\n' >saved; echo open sesame >clean; echo other >wrong
            cryptvmm setup --passphrase-file saved --user bob; cryptvmm disk create disk --size 1M");
        let mut vm = Guest::tiny(&["--memory=25M", "--name=web"]).start();
        "wx".chars().for_each(|command| vm.order(command));
        sh("cryptvmm ctl --name web snapshot /run/web.saved; cryptvmm lock");
        fails("cryptvmm run --restore web.saved", &["this host is locked"]);
        fails(
            "cryptvmm unlock --passphrase-file wrong",
            &["passphrase is wrong"],
        );
        sh("cryptvmm unlock --passphrase-file clean");
        assert_intact(&mut vm);
        assert_eq!(sh("echo cyp | cryptvmm run --restore web.saved"), "cy");
        // The backup opens the disks with no keyring.
        sh(&format!(
            "{USE_DISK} --identity /var/lib/cryptvmm/identity.age --passphrase-file clean"
        ));
        sh("chown bob disk");
        let as_bob = USE_DISK.replace(
            "cryptvmm",
            "setpriv --reuid=bob --regid=bob $groups cryptvmm",
        );
        sh(&format!("groups=--init-groups; {as_bob}"));
        fails(
            &format!("groups=--clear-groups; {as_bob}"),
            &["only root and the group kvm"],
        );
    });
}
