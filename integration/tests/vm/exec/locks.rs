//! A lock that meets a process which is stopped, starting or pinned.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;

use control::{Client, Identity};
use integration::exec::compile;
use integration::{eventually, role, run_in_lab, stdout_of};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::Pid;

use super::figures::signal_and_wait;
use super::hoard::Hoard;
use super::on_a_fit_host;
use crate::assert_refused;

fn start(folder: &Path, flags: &[&str], script: &str) -> (Hoard, Identity) {
    let (identity, recipient) = Identity::generate();
    let flags = [&["--lock-to", &recipient], flags].concat();
    (Hoard::start(folder, &flags, script), identity)
}

fn unlock(api: &Client, identity: &Identity) {
    let key = identity.unwrap(&api.wrapped_key().unwrap()).unwrap();
    api.unlock(&key).unwrap();
    assert!(!api.status().unwrap().locked);
}

#[track_caller]
fn assert_locked(hoard: &Hoard) {
    let report = hoard.api.report().unwrap();
    let resident = report.program.as_ref().unwrap().resident_total;
    assert!(
        report.clear.locked && resident == 0 && report.clear.warm_keys == 0,
        "{report:?}"
    );
}

fn ids(hoard: &Hoard) -> Vec<u32> {
    Vec::from_iter(hoard.status().processes.iter().map(|process| process.pid))
}

#[test]
fn each_further_lock_takes_those_that_were_missed_and_the_first_key_unlocks_all() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let (hoard, identity) = start(folder, &[], "exec ./hoard workers 2");
        let ids = ids(&hoard);
        for &id in &ids[1..] {
            signal_and_wait(id, Signal::SIGSTOP, true);
        }
        let stopped = |nth: usize| format!("process {} (hoard) is stopped", ids[nth]);
        assert_refused(&mut hoard.ctl(&["lock"]), 1, &[&stopped(1), &stopped(2)]);
        let wrapped_key = hoard.api.wrapped_key().unwrap();

        signal_and_wait(ids[1], Signal::SIGCONT, false);
        assert_refused(&mut hoard.ctl(&["lock"]), 1, &[&stopped(2)]);
        signal_and_wait(ids[2], Signal::SIGCONT, false);
        assert!(!hoard.api.status().unwrap().locked && hoard.status().resident_total >= 100);
        hoard.api.seal().unwrap();
        assert!(hoard.status().resident_total < 20);

        // One that is locked already is not missed.
        signal_and_wait(ids[0], Signal::SIGSTOP, true);
        hoard.api.lock().unwrap();
        signal_and_wait(ids[0], Signal::SIGCONT, false);
        assert_locked(&hoard);
        assert_eq!(hoard.api.wrapped_key().unwrap(), wrapped_key);
        assert!(hoard.api.unlock(&[7; 32]).is_err());
        assert_locked(&hoard);

        // A key that has been sent opens no later lock, also if its unlock has missed a process.
        let sent = identity.unwrap(&wrapped_key).unwrap();
        signal_and_wait(ids[2], Signal::SIGSTOP, true);
        assert!(hoard.api.unlock(&sent).is_err());
        signal_and_wait(ids[2], Signal::SIGCONT, false);
        hoard.api.lock().unwrap();
        assert!(hoard.api.unlock(&sent).is_err());
        assert_locked(&hoard);
        unlock(&hoard.api, &identity);
        hoard.end();
    });
}

#[test]
fn a_program_that_was_stopped_when_no_ping_came_is_locked_once_it_goes_on() {
    on_a_fit_host(|folder| {
        let script = "echo ready; read -r line; echo done";
        let (mut hoard, identity) = start(folder, &["--lock-unless-pinged=2s"], script);
        let id = hoard.program.child.id();
        // On a slow machine, the lock may come before the signal.
        loop {
            signal_and_wait(id, Signal::SIGSTOP, true);
            let has_been_missed = eventually("the lock", || {
                let (is_locked, errors) =
                    (hoard.api.status().unwrap().locked, hoard.status().errors);
                let is_missed = errors.iter().any(|error| error.contains("is stopped"));
                (is_locked || is_missed).then_some(is_missed)
            });
            hoard.api.ping().unwrap_err();
            signal_and_wait(id, Signal::SIGCONT, false);
            eventually("the rest of the lock", || {
                hoard.api.status().unwrap().locked.then_some(())
            });
            if has_been_missed {
                break;
            }
            unlock(&hoard.api, &identity);
        }
        assert_locked(&hoard);
        hoard.tell("\n");
        eventually("the program's end", || {
            if let Ok(wrapped_key) = hoard.api.wrapped_key() {
                let _ = hoard.api.unlock(&identity.unwrap(&wrapped_key).unwrap());
            }
            hoard.said.text().contains("done").then_some(())
        });
    });
}

#[test]
fn sigusr1_to_the_server_locks_the_program_and_sigusr2_wipes_it() {
    on_a_fit_host(|folder| {
        let (mut hoard, _) = start(folder, &[], "echo ready; read -r line");
        let api = UnixStream::connect(folder.join("sock")).unwrap();
        let server = Pid::from_raw(getsockopt(&api, PeerCredentials).unwrap().pid());
        kill(server, Signal::SIGUSR1).unwrap();
        eventually("the lock", || {
            hoard.api.status().unwrap().locked.then_some(())
        });
        kill(server, Signal::SIGUSR2).unwrap();
        assert_eq!(hoard.program.child.wait().unwrap().code(), Some(1));
    });
}

#[test]
fn a_child_of_vfork_or_posix_spawn_is_locked_and_wiped_with_its_parent() {
    on_a_fit_host(|folder| {
        compile(folder, "spawner", &[]);
        nix::unistd::mkfifo(&folder.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        for how in ["vfork", "spawn"] {
            let started = || {
                let (hoard, identity) = start(folder, &[], &format!("exec ./spawner {how}"));
                let id = hoard.program.child.id();
                eventually("the child", || {
                    let children = fs::read(format!("/proc/{id}/task/{id}/children"));
                    children.ok().filter(|ids| !ids.is_empty())
                });
                (hoard, identity)
            };
            let (mut hoard, identity) = started();
            hoard.api.seal().unwrap();
            hoard.api.lock().unwrap();
            assert_locked(&hoard);
            assert_eq!(ids(&hoard).len(), 1, "their memory counts once");
            hoard.tell("x");
            let writer = fs::File::options()
                .read(true)
                .write(true)
                .open(folder.join("fifo"));
            assert_locked(&hoard);
            assert!(!hoard.said.text().contains("done"));
            let key = identity.unwrap(&hoard.api.wrapped_key().unwrap()).unwrap();
            hoard.api.unlock(&key).unwrap();
            hoard.said.until("done");
            drop(writer.unwrap());
            hoard.end();

            let (hoard, _) = started();
            hoard.api.wipe().unwrap();
            hoard.end();
        }
    });
}

#[test]
fn every_lock_of_a_shell_that_keeps_starting_programs_is_whole() {
    on_a_fit_host(|folder| {
        let script = "echo ready; until [ -e end ]; do /bin/true; (exec /bin/echo) >>count; done";
        let (mut hoard, identity) = start(folder, &[], script);
        let mut rng = fastrand::Rng::with_seed(23);
        for _ in 0..150 {
            std::thread::sleep(std::time::Duration::from_micros(rng.u64(..20_000)));
            hoard.api.lock().unwrap();
            assert_locked(&hoard);
            unlock(&hoard.api, &identity);
        }
        fs::write(folder.join("end"), "").unwrap();
        assert!(hoard.program.child.wait().unwrap().success());
        assert!(!fs::read(folder.join("count")).unwrap().is_empty());
    });
}

/// In the lab, since many hosts forbid io_uring.
#[test]
#[ignore = "test-lab"]
fn pages_that_were_pinned_are_locked_once_the_pin_ends_and_come_back_whole() {
    if role().is_none() {
        return run_in_lab("lab", |lab| drop(compile(&lab.folder, "spawner", &[])));
    }
    let script = format!(
        "exec {}/spawner pins",
        std::env::current_dir().unwrap().display()
    );
    let (mut hoard, identity) = start(Path::new("/run"), &[], &script);
    for _ in 0..2 {
        assert_refused(&mut hoard.ctl(&["lock"]), 1, &["pinned"]);
        assert_eq!(hoard.status().resident_total, 50);
        assert!(!hoard.api.status().unwrap().locked);
    }
    hoard.program.signal(Signal::SIGKILL);
    eventually("the end of the pin", || hoard.api.lock().ok());
    assert_locked(&hoard);
    unlock(&hoard.api, &identity);
    hoard.tell("x");
    hoard.said.until("done");
}

#[test]
fn the_status_says_what_a_lock_leaves() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let (hoard, _) = start(folder, &["--clear-pages=2048"], "exec ./hoard kinds");
        for _ in ["ready", "locked"] {
            let shown = stdout_of(&mut hoard.ctl(&["status"]));
            let row = shown.lines().find(|line| line.starts_with("lock")).unwrap();
            let left = format!(
                "leaves the {} unprotected pages",
                hoard.status().unprotected
            );
            assert!(row.contains(&left) || row.contains("resumes"), "{shown}");
            assert!(!shown.contains("leaves no page"), "{shown}");
            hoard.api.lock().unwrap();
        }
        hoard.api.wipe().unwrap();
    });
}

#[test]
fn ssh_agent_is_refused_with_the_ways_out_and_its_copy_is_protected() {
    on_a_fit_host(|folder| {
        let sh = |script| {
            let mut shell = std::process::Command::new("sh");
            stdout_of(shell.args(["-ec", script]).current_dir(folder))
        };
        sh("install -m2755 /usr/bin/ssh-agent .; cp ssh-agent copy; ssh-keygen -q -N '' -f key");
        let words = [
            "A copy that `cp` makes",
            "cryptvmm signer",
            "--allow-unprotected",
        ];
        let (agent, under) = (folder.join("ssh-agent"), integration::exec::under);
        assert_refused(&mut under(super::SMALLEST, agent.as_path()), 1, &words);
        assert_refused(
            under(super::SMALLEST, Path::new("env")).arg(&agent),
            126,
            &words,
        );

        let script = "./copy -a agent sh -c 'ssh-add -q key; echo ready; read -r line; ssh-add -T key.pub && echo done'";
        let (mut hoard, identity) = start(folder, &[], script);
        hoard.api.lock().unwrap();
        assert_locked(&hoard);
        unlock(&hoard.api, &identity);
        hoard.tell("\n");
        hoard.said.until("done");
        hoard.api.wipe().unwrap_or_default();
    });
}
