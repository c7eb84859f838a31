//! `status`, `lock`, `unlock` and `wipe` for all that runs, and what a lock outlives.

use std::fs;
use std::process::{Command, Stdio};

use integration::signer::{Daemon, Keyring, P256};
use integration::{Guest, eventually, in_lab, role, run_in_lab, sh};
use nix::sys::signal::Signal;

use super::{Program, fails, prepare, said, states, status, works};
use crate::snapshots::assert_intact;

const AS_BOB: &str = "setpriv --reuid=bob --regid=kvm --clear-groups";
const UNLOCK: &str = "cryptvmm unlock --identity /run/key";
const LOAD: &str = "/run/lab/busybox insmod /run/lab/modules/cryptvmm_key.ko";

fn filled(arguments: &[&str]) -> Guest {
    let mut vm = Guest::tiny(&[&["--memory=25M", "--clear-pages=256"], arguments].concat()).start();
    "wx".chars().for_each(|command| vm.order(command));
    vm
}

/// The kernel turns back once it has frozen all processes, and the module has lost its master.
fn sleep() -> std::io::Result<()> {
    sh("echo freezer >/sys/power/pm_test; echo 0 >/sys/module/suspend/parameters/pm_test_delay");
    fs::write("/sys/power/state", "freeze")
}

#[test]
#[ignore = "test-lab"]
fn all_is_locked_by_one_command_and_outlives_a_sleep_and_a_new_module() {
    in_lab(|| {
        prepare();
        // It has run since before the setup.
        let mut early = Program::start("cryptvmm exec --name=early --");
        fails("cryptvmm lock", &["program early", "cryptvmm setup"]);
        sh(
            "cryptvmm setup --to $(age-keygen -y /run/key) --user bob; cryptvmm disk create disk --size 1M",
        );
        let mut vm = filled(&["--name=web", "--disk=disk"]);
        let mut bobs = Program::start(&format!("{AS_BOB} cryptvmm exec --"));
        sh("mkdir /run/keys");
        let keys = Keyring::new("/run/keys".as_ref());
        keys.add("ec", P256);
        let _signer = keys.serve(&["--key=ec.age", "--agent-socket=agent"]);
        let all = |state: &str| format!("web={state} early={state} sh={state} sock={state}");
        assert_eq!(states(), format!("keyring=unlocked {}", all("running")));
        works(
            "cryptvmm status",
            &[
                &format!("{}  bob   cpu", bobs.daemon.child.id()),
                "web    VM ",
                "would now give",
            ],
        );
        assert!(sleep().is_err());
        sh("cryptvmm ctl --name web pause");
        assert!(states().contains("web=paused"));
        sh("cryptvmm ctl --name web resume");

        assert_eq!(
            sh(&format!("{AS_BOB} cryptvmm lock")),
            "program sh: locked\n"
        );
        assert_eq!(states().matches("=locked").count(), 1);
        sh("chmod 644 /run/key");
        assert_eq!(sh(&format!("{AS_BOB} {UNLOCK}")), "program sh: unlocked\n");

        for _ in 0..2 {
            sh("cryptvmm lock");
            assert_eq!(states(), format!("keyring=locked {}", all("locked")));
            sleep().unwrap();
        }
        sh("cryptvmm lock; /run/lab/busybox rmmod cryptvmm_key");
        fails(
            UNLOCK,
            &[
                "VM web: the key module is not loaded",
                "program sh",
                "5 of 5 were missed",
            ],
        );
        sh(&format!("{LOAD}; chmod 666 /dev/cryptvmm-key"));
        fails(
            "cryptvmm unlock --identity /run/other",
            &["not the identity of any"],
        );
        assert_eq!(states(), format!("keyring=locked {}", all("locked")));
        sh(UNLOCK);
        assert_eq!(states(), format!("keyring=unlocked {}", all("running")));
        assert_intact(&mut vm);
        early.assert_intact();
        bobs.assert_intact();
        keys.sh("ssh-add -L >ssh.pub; ssh-add -T ssh.pub");
        assert!(sleep().is_err(), "they use the new module");

        one_that_is_missed_is_named(&mut early);
        works(
            "cryptvmm wipe",
            &["VM web: wiped", "program sh: wiped", "signer sock: wiped"],
        );
        assert_eq!(vm.wait(), Some(1));
        eventually("their end", || (states() == "keyring=locked").then_some(()));
        assert_eq!(status()["image"], "no page and no key");
    });
}

fn one_that_is_missed_is_named(program: &mut Program) {
    let id = program.daemon.child.id();
    program.daemon.signal(Signal::SIGSTOP);
    eventually("the stop", || {
        let threads = integration::threads_of(id).len();
        (sh(&format!("cat /proc/{id}/task/*/stat"))
            .matches(") T ")
            .count()
            == threads)
            .then_some(())
    });
    fails(
        "cryptvmm lock",
        &[
            "program early: not everything is locked",
            "is stopped",
            "VM web: locked",
        ],
    );
    assert!(sleep().is_err() && states().contains("early=stopped"));
    program.daemon.signal(Signal::SIGCONT);
    sh(&format!("cryptvmm lock; {UNLOCK}"));
    program.assert_intact();

    // With its server gone, only the key module knows of it.
    let mut orphan = Program::start("cryptvmm exec --name=orphan --");
    let members = status()["members"].as_array().unwrap().clone();
    let server = &members.iter().find(|it| it["name"] == "orphan").unwrap()["pid"];
    sh(&format!("kill -9 {server}"));
    orphan.daemon.messages.until("cannot be locked");
    let named = format!("process {} (sh)", orphan.daemon.child.id());
    works("cryptvmm status", &[&named]);
    fails("cryptvmm lock", &[&named, "has no socket"]);
    drop(orphan.daemon.child.stdin.take());
    orphan.daemon.child.wait().unwrap();
    sh(UNLOCK);
}

#[test]
#[ignore = "test-full"]
fn a_program_that_keeps_starting_others_lets_go_of_the_module_at_each_lock() {
    in_lab(|| {
        prepare();
        sh("cryptvmm setup --to $(age-keygen -y /run/key)");
        let mut shell = Command::new("cryptvmm");
        shell.args([
            "exec",
            "--",
            "sh",
            "-ec",
            "until [ -e /run/enough ]; do /bin/echo x | cat >&2; done",
        ]);
        let mut shell = Daemon::start(&mut shell);
        for _ in 0..25 {
            shell.messages.until("x\n");
            sh(&format!(
                "cryptvmm lock; /run/lab/busybox rmmod cryptvmm_key; {LOAD}; {UNLOCK}"
            ));
        }
        fs::write("/run/enough", "").unwrap();
        assert!(shell.child.wait().unwrap().success());
        assert_eq!(shell.messages.text().replace("x\n", ""), "");
    });
}

#[test]
#[ignore = "test-lab"]
fn frames_are_held_again_after_an_unlock() {
    let pattern = integration::tiny::PATTERN.to_le_bytes().repeat(2);
    if role().is_none() {
        let mut found = Vec::new();
        integration::observe_in_lab(
            |lab| lab.memory_mib = 512,
            |_, ram, _| {
                found.push(
                    audit::scan(fs::File::open(ram).unwrap(), &pattern)
                        .unwrap()
                        .pages,
                )
            },
        );
        let (running, killed) = (found[found.len() - 2], found[found.len() - 1]);
        return assert!((1..=256).contains(&running) && killed == 0, "{found:?}");
    }
    prepare();
    sh("cryptvmm setup --to $(age-keygen -y /run/key)");
    let mut vm = filled(&[]);
    sh(&format!(
        "cryptvmm lock; /run/lab/busybox rmmod cryptvmm_key; {LOAD}; {UNLOCK}"
    ));
    assert_intact(&mut vm);
    lab::compact_memory().unwrap();
    lab::request_image("running").unwrap();
    vm.signal(Signal::SIGKILL);
    vm.wait();
    eventually("the lock", || cryptvmm_works("lock").then_some(()));
    lab::wait_for_the_key_module().unwrap();
    lab::request_image("killed").unwrap();
}

fn cryptvmm_works(command: &str) -> bool {
    Command::new("cryptvmm")
        .arg(command)
        .output()
        .unwrap()
        .status
        .success()
}

#[test]
#[ignore = "test-full"]
fn with_a_tpm_all_outlives_its_reset() {
    if role().is_none() {
        return run_in_lab("lab", |lab| (lab.key_module, lab.tpm) = (false, true));
    }
    prepare();
    works(
        "cryptvmm setup --key-root tpm --to $(age-keygen -y /run/key)",
        &["init_on_free"],
    );
    // The lab's own TPM cannot be reset from inside, and a simulator's can.
    let simulator = lab::Swtpm::start().unwrap();
    let mut on_device = Program::start("cryptvmm exec --");
    let mut vm = filled(&[
        "--key-root=tpm",
        &format!("--tpm={}", simulator.socket().display()),
    ]);
    works("cryptvmm status", &["tpm", "with access to the TPM all of"]);
    sh("cryptvmm lock");
    simulator.reset().unwrap();
    sh(UNLOCK);
    assert_intact(&mut vm);
    on_device.assert_intact();
}

#[test]
#[ignore = "test-full"]
fn a_vm_in_a_jail_is_found_and_gets_the_hosts_recipients() {
    in_lab(|| {
        prepare();
        sh("cryptvmm setup --to $(age-keygen -y /run/key)");
        fs::write("/run/tiny", integration::tiny::kernel()).unwrap();
        let jail = "mount -t tmpfs none /etc/cryptvmm; mount -t tmpfs none /var/lib/cryptvmm
            mkdir -p /run/cryptvmm.d; mount -t tmpfs none /run/cryptvmm.d
            exec cryptvmm run --kernel /run/tiny --memory 25M --name jailed";
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "sh", "-ec", jail]);
        let mut vm = Daemon::start(unshare.stdin(Stdio::null()).stdout(Stdio::piped()));
        integration::Stream::collect(vm.child.stdout.take().unwrap()).until(">");
        works("cryptvmm lock", &["VM jailed: locked"]);
        assert_eq!(states(), "keyring=locked jailed=locked");
        assert!(said(UNLOCK, false).contains("VM jailed: unlocked"));
    });
}
