//! A program may hold no more shared memory than one Clear.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use integration::exec::{compile, under};
use integration::signer::{Daemon, as_another_user};
use integration::{built, role, run_in_lab, stdout_of};

use super::{SMALLEST, on_a_fit_host};
use crate::assert_refused;

const WAYS_OUT: [&str; 3] = ["of shared memory", "--allow-unprotected", "container"];

fn run_every_case(folder: &Path, start: impl Fn(&[&str]) -> Command) {
    let cases = stdout_of(&mut Command::new(folder.join("sharing")));
    assert!(cases.lines().count() >= 15);
    for case in cases.lines() {
        let run = |command: &mut Command| {
            let output = command.arg(case).current_dir(folder).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr).into_owned();
            assert_eq!(output.stdout, b"passed\n", "{command:?}: {said}");
            said
        };
        let said = run(&mut start(SMALLEST));
        assert!(
            WAYS_OUT.iter().all(|it| said.contains(it)),
            "{case}: {said}"
        );
        for flags in [&[][..], &[SMALLEST[0], "--allow-unprotected"]] {
            let said = run(start(flags).env("NO_LIMIT", ""));
            assert!(!said.contains(WAYS_OUT[0]), "{case}: {said}");
        }
    }
}

#[test]
fn every_kind_counts_in_all_processes_together() {
    on_a_fit_host(|folder| {
        let program = compile(folder, "sharing", &[]);
        run_every_case(folder, |flags| under(flags, &program));

        // What a lock and the server need is not the program's.
        let lock_to = format!("--lock-to={}", control::Identity::generate().1);
        let mut served = under(&[SMALLEST[0], "--api-sock=sock", &lock_to], &program);
        stdout_of(served.arg("processes_share_one_limit").current_dir(folder));
    });
}

/// A command for a user who is not root, and who has userfaultfd in the lab.
fn in_the_lab_as_a_user(flags: &[&str], program: &str) -> Command {
    let mut words = as_another_user().split(' ');
    let mut command = Command::new(words.next().unwrap());
    command
        .args(words)
        .env("HOME", "/run/user")
        .current_dir("/run/user");
    if !flags.is_empty() {
        command.args(["/run/user/cryptvmm", "exec"]).args(flags);
    }
    command.arg(program);
    command
}

#[test]
#[ignore = "test-full"]
fn it_does_for_an_ordinary_user_on_the_labs_kernel() {
    if role().is_none() {
        return run_in_lab("lab", |lab| drop(compile(&lab.folder, "sharing", &[])));
    }
    integration::sh(&format!(
        "mkdir -m 777 /run/user; cp sharing '{}' /run/user; chmod a+rx /run/user/*
         chmod 666 /dev/userfaultfd; mkdir -p /dev/shm; chmod 1777 /dev/shm",
        built().binary.display()
    ));
    run_every_case("/run/user".as_ref(), |flags| {
        in_the_lab_as_a_user(flags, "./sharing")
    });
}

#[test]
fn postgresql_is_refused_unless_its_buffers_fit_or_that_is_allowed() {
    let programs = lab::postgres().unwrap();
    on_a_fit_host(|folder| {
        let shell = |flags: &[&str], script: &str| {
            // It will not run as root, so it needs our right to userfaultfd and to lock memory.
            let user = match as_another_user() {
                "" => String::new(),
                user => format!(
                    "{user} --inh-caps=+sys_ptrace,+ipc_lock --ambient-caps=+sys_ptrace,+ipc_lock"
                ),
            };
            let ours = match flags {
                [] => String::new(),
                _ => format!("./cryptvmm exec {} --", flags.join(" ")),
            };
            let mut command = Command::new("sh");
            command
                .args(["-ec", &format!("exec {user} {ours} {script}")])
                .current_dir(folder);
            command
                .env("HOME", folder)
                .env("LD_LIBRARY_PATH", folder.join("tree/libraries"));
            command
        };
        let mut copy = Command::new("sh");
        copy.args(["-ec", "cp -rL \"$0\" tree; cp \"$1\" .; chmod -R a+rwX ."]);
        stdout_of(copy.arg(&programs).arg(&built().binary).current_dir(folder));
        stdout_of(&mut shell(
            &[],
            "tree/usr/lib/postgresql/*/bin/initdb --no-sync -A trust -U me data",
        ));

        let server = "tree/usr/lib/postgresql/*/bin/postgres -D data -h '' -k $PWD";
        assert_refused(&mut shell(&["--clear-pages=1024"], server), 1, &WAYS_OUT);
        for (flags, settings) in [
            (&["--clear-pages=32MiB"][..], "-B 8MB"),
            (&["--allow-unprotected", "--clear-pages=4096"], ""),
        ] {
            let mut server = Daemon::start(&mut shell(flags, &format!("{server} {settings}")));
            server.messages.until("ready to accept connections");
            let query = "tree/usr/lib/postgresql/*/bin/psql -h $PWD -U me -qAt postgres -c \
                'create temp table t as select generate_series(1, 1000) n; select sum(n) from t'";
            assert_eq!(stdout_of(&mut shell(&[], query)), "500500\n");
            assert!(!server.messages.text().contains(WAYS_OUT[0]));
        }
    });
}

#[test]
fn qemu_is_refused_a_guest_in_shared_memory() {
    on_a_fit_host(|_| {
        let qemu = |flags, backend: &str| {
            let mut qemu = under(flags, "qemu-system-x86_64");
            qemu.args("-accel tcg -S -nodefaults -display none -monitor stdio -m 64".split(' '));
            qemu.args(["-machine", "memory-backend=ram", "-object"]);
            qemu.arg(format!("memory-backend-{backend},id=ram,size=64M"));
            qemu
        };
        for backend in ["memfd", "ram,share=on"] {
            let mut refused = qemu(&["--clear-pages=4096"], backend);
            assert_refused(refused.stdout(Stdio::null()), 1, &WAYS_OUT);
            let mut allowed = qemu(&["--clear-pages=4096", "--allow-unprotected"], backend);
            let mut allowed = Daemon::start(allowed.stdin(Stdio::piped()).stdout(Stdio::null()));
            writeln!(allowed.child.stdin.as_mut().unwrap(), "quit").unwrap();
            assert!(allowed.child.wait().unwrap().success());
        }
    });
}
