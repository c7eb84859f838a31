//! Reboots, panics and restarts, and `ctl snapshot` with `run --restore`.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Command;

use integration::{Guest, Launch, cryptvmm, eventually, in_lab, sh, stdout_of};
use serde_json::Value;

use crate::assert_refused;
use crate::devices::{ctl, published_page};
use crate::snapshots::{assert_intact, filled, make_identity};

const PANICKED: &str = "kernel has panicked";

pub fn restored(arguments: &[&str]) -> Guest {
    let mut command = cryptvmm(&["run", "--restore=saved", "--identity=identity"]);
    command.args(arguments);
    Launch::new(command).start()
}

#[test]
#[ignore = "test-lab"]
fn each_policy_acts_on_its_own_event_and_a_panic_is_always_logged() {
    in_lab(|| {
        // `n` tells pvpanic, and `m` marks the next reboot as a panic's.
        for (flag, keys, status, is_panic) in [
            ("--cpus=1", "n", 1, true),
            ("--cpus=1", "mr", 1, true),
            ("--cpus=1", "t", 1, false),
            ("--on-reboot=restart", "n", 1, true),
            ("--on-panic=exit", "nr", 0, true),
            ("--on-panic=exit", "t", 0, false),
            ("--on-reboot=restart", "p", 0, false),
            ("--on-panic=restart", "r", 0, false),
        ] {
            let mut vm = Guest::tiny(&[flag]).start();
            vm.send(keys);
            assert_eq!(vm.wait(), Some(status), "{flag} {keys}");
            assert_eq!(vm.messages.text().contains(PANICKED), is_panic);
        }
        std::env::set_current_dir("/run").unwrap();
        fs::write("tiny", integration::tiny::kernel()).unwrap();
        let mut firecracker = Guest::firecracker(&[]).start().serving();
        firecracker.ask("PUT /boot-source", r#"{"kernel_image_path": "tiny"}"#);
        firecracker.ask("PUT /actions", crate::plain_disks::START);
        firecracker.send("nr");
        assert_eq!(firecracker.wait(), Some(0));
        a_restart_wipes_backs_off_and_can_be_locked_meanwhile();
    });
}

fn a_restart_wipes_backs_off_and_can_be_locked_meanwhile() {
    let mut vm = filled(&["--on-reboot=restart", "--on-panic=restart", "--cpus=2"]);
    assert!(vm.status().crypt > 1000);
    for (key, message) in [("r", "restarts\n"), ("t", "in 500ms"), ("n", "in 1s")] {
        vm.send(key);
        vm.messages.until(message);
        vm.console.until(">");
        assert!(vm.status().crypt < 50);
        vm.order('w');
        vm.order('x');
        assert_intact(&mut vm);
    }
    vm.send("r");
    vm.messages.until("in 2s");
    vm.api().lock().unwrap();
    stdout_of(&mut ctl(&vm, &["unlock", "--identity=identity"]));
    vm.console.until(">");
    // Most guests end a shutdown with a reboot.
    vm.api().send_ctrl_alt_del().unwrap();
    vm.send("r");
    assert_eq!(vm.wait(), Some(0));
}

#[test]
#[ignore = "test-lab"]
fn ctl_saves_what_run_restores_and_acts_on_many_at_once() {
    in_lab(|| {
        std::env::set_current_dir("/run").unwrap();
        let mut first = filled(&[]);
        fs::write("notes", "mine").unwrap();
        assert_refused(
            &mut ctl(&first, &["snapshot", "notes"]),
            1,
            &["no snapshot"],
        );
        assert_intact(&mut first);
        for action in [
            &["snapshot", "saved"][..],
            &["pause"],
            &["snapshot", "saved"],
        ] {
            stdout_of(&mut ctl(&first, action));
        }
        assert_eq!(first.get("/")["state"], "Paused");
        stdout_of(&mut ctl(&first, &["resume"]));
        assert_intact(&mut first);

        for (flag, status, words) in [
            ("--disk=notes", 2, "has 0"),
            ("--publish=8080:80", 2, "no --publish"),
            ("--memory=1G", 2, "cannot be used with"),
        ] {
            let mut run = cryptvmm(&["run", "--restore=saved", "--identity=identity", flag]);
            assert_refused(&mut run, status, &[words]);
        }
        let mut second = restored(&["--lock-to", sh("age-keygen -y identity").trim()]);
        assert_intact(&mut second);
        let mut third = restored(&[]);
        third.send("n");
        assert_eq!(third.wait(), Some(1));
        several_sockets([first, second]);
    });
}

fn several_sockets(mut vms: [Guest; 2]) {
    fs::create_dir("vms").unwrap();
    for (name, vm) in ["vms/b", "vms/c"].iter().zip(&vms) {
        std::os::unix::fs::symlink(vm.socket(), name).unwrap();
    }
    let all = |arguments: &[&str]| -> Command {
        let mut command = cryptvmm(&["ctl", "--api-sock=vms"]);
        command.args(arguments);
        command
    };
    let locked = || vms.each_ref().map(|vm| vm.status().locked);
    let stuck = UnixListener::bind("vms/a").unwrap();
    let mut waiting = all(&["lock", "--timeout=1h"]).spawn().unwrap();
    eventually("the two", || (locked() == [true; 2]).then_some(()));
    drop(stuck);
    assert_eq!(waiting.wait().unwrap().code(), Some(1));
    fs::remove_file("vms/a").unwrap();

    let _stuck = UnixListener::bind("stuck").unwrap();
    let mut late = cryptvmm(&["ctl", "wipe", "--api-sock=stuck", "--timeout=50ms"]);
    assert_refused(&mut late, 1, &["no answer after 50ms", "1 of 1"]);
    assert_refused(&mut all(&["seal"]), 2, &["only status, lock"]);
    for word in ["unlocked", "not locked"] {
        let said = stdout_of(&mut all(&["unlock", "--identity=identity"]));
        assert_eq!(said.matches(&format!(": {word}\n")).count(), 2, "{said}");
    }
    let mut both_sides = cryptvmm(&[
        "ctl",
        "--api-sock=vms/b",
        "status",
        "--json",
        "--api-sock=vms/c",
    ]);
    let status: Value = serde_json::from_str(&stdout_of(&mut both_sides)).unwrap();
    assert!(status["vms/b"]["locked"] == false && status["vms/c"]["pages"] == 1024);
    stdout_of(&mut all(&["wipe"]));
    assert_eq!(vms.each_mut().map(Guest::wait), [Some(1); 2]);
}

#[test]
#[ignore = "test-full"]
fn linux_keeps_its_port_and_its_encrypted_disk_through_a_panic_a_restore_and_a_reboot() {
    in_lab(|| {
        std::env::set_current_dir("/run").unwrap();
        let recipient = make_identity();
        stdout_of(&mut cryptvmm(&[
            "disk",
            "create",
            "disk",
            "--size=4M",
            "--to",
            &recipient,
        ]));
        let arguments = "--clear-pages=65536 --cpus=2 --disk=disk --identity=identity --publish=8080:80 \
            --balloon --on-panic=restart --lock-to";
        let arguments: Vec<_> = arguments.split(' ').chain([&*recipient]).collect();
        let mut guest = Guest::linux(&arguments).start().booted();
        let mut places = std::collections::HashSet::new();
        let mut is_whole = |guest: &mut Guest, note: &str| {
            places.insert(guest.shell("grep -m1 ' _stext$' /proc/kallsyms"));
            assert!(published_page().contains("Hello from the cryptvmm demo guest"));
            let read = "dd if=/dev/vda count=1 iflag=direct 2>&- | head -n 1; nproc; ls /tmp";
            assert_eq!(guest.shell(read), format!("kept\n2\n{note}").trim());
        };
        guest.shell("echo kept | dd of=/dev/vda conv=fsync; touch /tmp/lost");
        is_whole(&mut guest, "lost");

        // A restart needs no identity, and does not wait for the guest's own reboot.
        fs::rename("identity", "away").unwrap();
        guest.send("echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger\n");
        guest.messages.until(PANICKED);
        guest = guest.booted();
        guest.shell("touch /tmp/saved");
        is_whole(&mut guest, "saved");
        fs::rename("away", "identity").unwrap();

        for action in [&["pause"][..], &["snapshot", "saved"], &["wipe"]] {
            stdout_of(&mut ctl(&guest, action));
        }
        guest.wait();
        let mut guest = restored(&["--clear-pages=65536", "--on-reboot=restart"]);
        guest.messages.until("restored");
        is_whole(&mut guest, "saved");
        guest.send("reboot -f\n");
        guest = guest.booted();
        is_whole(&mut guest, "");
        assert!(
            places.len() > 1,
            "KASLR has not moved the kernel: {places:?}"
        );
        stdout_of(&mut ctl(&guest, &["shutdown", "--timeout=15m"]));
        assert_eq!(guest.wait(), Some(0));
    });
}

#[test]
#[ignore = "test-full"]
fn a_panic_before_any_driver_is_loaded_is_known_too() {
    in_lab(|| {
        for (flag, status, words) in [
            ("--cpus=1", 1, PANICKED),
            ("--on-panic=exit", 0, "told of a kernel panic"),
        ] {
            let arguments = [
                "--clear-pages=65536",
                "--cmdline=quiet rdinit=/bin/false",
                flag,
            ];
            let mut guest = Guest::linux(&arguments).start();
            assert_eq!(guest.wait(), Some(status));
            assert!(guest.messages.text().contains(words));
        }
    });
}
