//! The status counts all of a program's plaintext, and an action that misses some fails.

use std::fs;
use std::path::Path;
use std::process::Command;

use integration::exec::{compile, under};
use integration::{built, eventually, stdout_of};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::hoard::Hoard;
use super::{SMALLEST, on_a_fit_host};
use crate::assert_refused;

pub fn signal_and_wait(process: u32, signal: Signal, is_stopped: bool) {
    kill(Pid::from_raw(process.cast_signed()), signal).unwrap();
    eventually("the signal", || {
        let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
        let mut states =
            threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("stat")));
        states
            .all(|stat| stat.unwrap().contains(") T") == is_stopped)
            .then_some(())
    });
}

#[test]
fn each_kind_of_memory_that_cannot_be_sealed_is_counted_and_named() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let control = Hoard::start(folder, &[], "exec ./hoard workers 0");
        assert!(control.status().unprotected < 100, "{:?}", control.status());
        control.end();

        let hoard = Hoard::start(folder, &["--clear-pages=2048"], "exec ./hoard kinds");
        hoard.api.seal().unwrap();
        let status = hoard.status();
        assert!(
            (2500..2600).contains(&status.unprotected) && status.resident_total < 10,
            "{status:?}"
        );
        let [process] = &status.processes[..] else {
            panic!("{status:?}");
        };
        assert_eq!(
            (process.pid, &*process.command),
            (hoard.program.child.id(), "hoard")
        );
        let shown = stdout_of(&mut hoard.ctl(&["status"]));
        for words in [
            "3.9 MiB in shared memory",
            "2.0 MiB in memfds",
            "MiB in written pages of private file mappings",
            "MiB in mappings made by raw system calls",
        ] {
            assert!(
                process.why.contains(words) && shown.contains(words),
                "{shown}"
            );
        }
        let total = (status.unprotected + status.resident_total).to_string();
        let lead = shown.lines().find(|line| line.contains("MiB")).unwrap();
        assert!(
            lead.starts_with("plaintext") && lead.contains(&total),
            "{shown}"
        );
        hoard.end();
    });
}

#[test]
fn workers_add_up_and_one_that_is_stopped_is_named_and_stops_no_other() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let hoard = Hoard::start(folder, &[], "exec ./hoard workers 8");
        let status = hoard.status();
        assert_eq!(status.processes.len(), 9);
        assert!(
            status.resident_total >= 800 && hoard.api.status().unwrap().resident < 400,
            "{status:?}"
        );

        let mut workers = status
            .processes
            .iter()
            .filter(|process| process.resident >= 100);
        let stopped = workers
            .find(|process| process.pid != hoard.program.child.id())
            .unwrap()
            .pid;
        signal_and_wait(stopped, Signal::SIGSTOP, true);
        let name = format!("process {stopped} (hoard) is stopped");
        assert_refused(
            &mut hoard.ctl(&["resize", "5000"]),
            1,
            &[&name, "keeps its size"],
        );
        assert_refused(&mut hoard.ctl(&["seal"]), 1, &[&name]);
        for process in hoard.status().processes {
            let is_stopped = process.pid == stopped;
            assert_eq!(
                (process.resident >= 100, process.trouble.is_some()),
                (is_stopped, is_stopped)
            );
        }
        signal_and_wait(stopped, Signal::SIGCONT, false);
        assert_eq!(hoard.api.status().unwrap().pages, 1024);
        hoard.api.seal().unwrap();
        assert!(hoard.status().resident_total < 9 * 20);
        hoard.end();
    });
}

#[test]
fn a_stopped_process_that_was_never_asked_has_its_crypt_counted_as_exposed() {
    on_a_fit_host(|folder| {
        let script = "exec python3 -c 'import os; data = os.urandom(32 << 20); print(\"ready\", flush=True); input()'";
        let hoard = Hoard::start(folder, &["--key-root=memory"], script);
        let id = hoard.program.child.id();
        signal_and_wait(id, Signal::SIGSTOP, true);
        let stopped = hoard.api.status().unwrap();
        signal_and_wait(id, Signal::SIGCONT, false);
        let running = hoard.api.status().unwrap();
        assert!(running.crypt > 7000, "{running:?}");
        assert!(
            stopped.crypt > 7000 && stopped.exposed > 7000 && stopped.warm_keys > 50,
            "{stopped:?}"
        );
        hoard.api.wipe().unwrap();
    });
}

#[test]
fn a_limit_on_descriptors_hides_no_process() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let start = |limit: &str| {
            let script =
                format!("ulimit {limit}; exec \"$0\" exec --api-sock=sock ./hoard workers 40");
            let mut command = Command::new("sh");
            command.args(["-c", &script]).arg(&built().binary);
            Hoard::run(folder, command)
        };
        let soft = start("-Sn 30");
        soft.api.seal().unwrap();
        assert!(
            soft.status()
                .processes
                .iter()
                .all(|process| process.resident < 20)
        );
        soft.end();

        let hard = start("-n 60");
        assert_refused(
            &mut hard.ctl(&["seal"]),
            1,
            &["(hoard) has no link", "descriptors"],
        );
        let status = hard.status();
        let missed = status
            .processes
            .iter()
            .filter(|process| process.trouble.is_some());
        assert!(status.processes.len() == 41 && missed.count() > 0 && status.resident_total > 1000);
        hard.end();
    });
}

#[test]
fn an_unprotected_child_runs_only_if_allowed_and_is_then_counted() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &["-static"]);
        let script = "env -i ./hoard workers 1; exit";
        let words = ["statically linked", "--allow-unprotected"];
        assert_refused(
            under(SMALLEST, "sh")
                .args(["-c", script])
                .current_dir(folder),
            126,
            &words,
        );
        let hoard = Hoard::start(folder, &["--allow-unprotected"], script);
        let status = hoard.status();
        let bare = status
            .processes
            .iter()
            .filter(|process| process.why.contains("without the library"));
        assert!(bare.count() == 2 && status.unprotected > 100, "{status:?}");
        assert_refused(
            &mut hoard.ctl(&["seal"]),
            1,
            &["(hoard) runs without the library"],
        );
        hoard.end();
    });
}

#[test]
fn a_later_command_joins_the_server_of_a_daemon() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let mut first = Hoard::start(folder, &[], "exec 3<&0; setsid ./hoard workers 0 <&3 &");
        let stdin = first.program.child.stdin.take();
        first.program.child.wait().unwrap();
        let second = Hoard::start(folder, &[], "exec ./hoard workers 0");
        assert_eq!(second.status().processes.len(), 2);
        drop(stdin);
        eventually("the daemon's end", || {
            (second.status().processes.len() == 1).then_some(())
        });
        second.end();
    });
}

fn build_go(folder: &Path, name: &str, cgo: &str, imports: &str, body: &str) {
    let source = format!("package main\n{imports}\nfunc main() {{ {body}; print(\"ran\") }}\n");
    fs::write(folder.join(format!("{name}.go")), source).unwrap();
    let mut go = Command::new("go");
    go.args(["build", "-buildmode=pie", "-o", name, &format!("{name}.go")]);
    stdout_of(go.env("CGO_ENABLED", cgo).current_dir(folder));
}

#[test]
fn go_programs_that_would_run_unprotected_are_refused() {
    on_a_fit_host(|folder| {
        build_go(folder, "pure", "0", "", "");
        let imports = "import \"C\"\nimport \"syscall\"";
        build_go(
            folder,
            "starter",
            "1",
            imports,
            "syscall.ForkExec(\"/bin/true\", nil, nil)",
        );
        for (name, reason) in [
            ("pure", "Go program without cgo"),
            ("starter", "starts other programs"),
        ] {
            let program = folder.join(name);
            assert_refused(&mut under(SMALLEST, &program), 1, &[reason]);
            assert_refused(under(SMALLEST, "env").arg(&program), 126, &[reason]);
            assert_refused(
                &mut under(&["--allow-unprotected"], &program),
                0,
                &[reason, "ran"],
            );
        }
    });
}
