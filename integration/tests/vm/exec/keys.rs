//! Locks, wipes, rekeys and the roots, across all the processes of a program.

use std::path::Path;

use control::{Client, Identity};
use integration::exec::{compile, under};
use integration::{eventually, role, run_in_lab, sh, stdout_of};
use memory_backend::KeyRoot;
use nix::sys::signal::Signal;

use super::figures::signal_and_wait;
use super::hoard::Hoard;
use super::on_a_fit_host;
use super::pattern::Pattern;
use crate::assert_refused;

fn refusal<T>(result: Result<T, control::ClientError>) -> String {
    result.err().unwrap().to_string()
}

fn unlock(api: &Client, identity: &Identity) -> Result<(), control::ClientError> {
    api.unlock(&identity.unwrap(&api.wrapped_key()?).unwrap())
}

/// The pattern program keeps its data through a fork, a rekey and a lock.
fn live_through_everything(folder: &Path, flags: &[&str], forks: bool, root: KeyRoot) {
    let (identity, recipient) = Identity::generate();
    let flags = [
        &[
            "--api-sock=sock",
            "--drop-keys-after=1h",
            "--lock-to",
            &recipient,
        ],
        flags,
    ]
    .concat();
    let (mut pattern, api) = (
        Pattern::start(&flags, folder, "a"),
        Client::new(folder.join("sock")),
    );
    if forks {
        pattern.order("f");
    }
    api.rekey().unwrap();
    pattern.order("v");
    let status = api.status().unwrap();
    assert!(
        status.rekeys > 40 && status.can_lock && !status.locked,
        "{status:?}"
    );
    assert_eq!(status.key_root, root);
    let most_warm = match root {
        KeyRoot::Cpu => 0..=0,
        KeyRoot::Tpm(_) => 1..=8,
        _ => 40..=1000,
    };
    assert!(most_warm.contains(&status.warm_keys), "{status:?}");

    let mut earlier_key = vec![7; 32];
    for _ in 0..2 {
        api.lock().unwrap();
        api.lock().unwrap();
        pattern.tell("v");
        assert!(refusal(api.unlock(&earlier_key)).contains("not the key"));
        for refused in [api.seal(), api.rekey(), api.resize(500)] {
            assert!(refusal(refused).contains("locked"));
        }
        let report = api.report().unwrap();
        assert!(
            report.clear.locked && report.clear.warm_keys == 0,
            "{report:?}"
        );
        assert_eq!(report.program.unwrap().resident_total, 0);

        earlier_key = identity
            .unwrap(&api.wrapped_key().unwrap())
            .unwrap()
            .to_vec();
        api.unlock(&earlier_key).unwrap();
        pattern.said.until("ready\n");
        assert!(!api.status().unwrap().locked && refusal(api.wrapped_key()).contains("not locked"));
    }
    api.lock().unwrap();
    api.wipe().unwrap();
    assert_eq!(pattern.program.child.wait().unwrap().code(), Some(1));
    eventually("the end of the server", || {
        (!folder.join("sock").exists()).then_some(())
    });
}

#[test]
fn with_the_root_in_memory_and_in_a_tpm() {
    on_a_fit_host(|folder| {
        Pattern::compile(folder);
        live_through_everything(folder, &["--key-root=memory"], true, KeyRoot::Memory);
        // The simulator takes one connection at a time.
        let simulator = lab::Swtpm::start().unwrap();
        let tpm = format!("--tpm={}", simulator.socket().display());
        live_through_everything(
            folder,
            &["--key-root=tpm", "--warm-keys=4", &tpm],
            false,
            KeyRoot::usual_tpm(),
        );
    });
}

#[test]
#[ignore = "test-full"]
fn with_the_root_in_the_cpu_and_in_the_kernels_tpm_through_forks() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            (lab.tpm, lab.key_module) = (true, true);
            Pattern::compile(&lab.folder);
            compile(&lab.folder, "servers", &[]);
        });
    }
    let folder = Path::new("/run/test");
    sh("mkdir -m 777 /run/test; cp * /run/test; chmod 666 /dev/userfaultfd");
    live_through_everything(folder, &[], true, KeyRoot::Cpu);
    live_through_everything(
        folder,
        &["--key-root=tpm", "--warm-keys=4"],
        true,
        KeyRoot::usual_tpm(),
    );

    let mut servers = under(&["--key-root=cpu"], "./servers");
    servers
        .arg("a_worker_takes_a_new_root_and_user")
        .current_dir(folder);
    assert_eq!(stdout_of(&mut servers), "passed\n");
    let script = "import os; os.setuid(1234); data = b'x' * 9000000
os._exit(data.count(b'x') != 9000000) if os.fork() == 0 else print(os.wait()[1])";
    let mut python = under(&["--key-root=cpu"], "/usr/bin/python3");
    assert_eq!(stdout_of(python.args(["-S", "-c", script])), "0\n");
}

#[test]
fn a_lock_or_an_unlock_that_misses_a_process_names_it_and_loses_nothing() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let (identity, recipient) = Identity::generate();
        let hoard = Hoard::start(folder, &["--lock-to", &recipient], "exec ./hoard workers 2");
        let (api, first) = (&hoard.api, hoard.program.child.id());
        let worker = hoard
            .status()
            .processes
            .iter()
            .map(|p| p.pid)
            .find(|&id| id != first)
            .unwrap();
        let name = format!("process {worker} (hoard)");

        signal_and_wait(worker, Signal::SIGSTOP, true);
        assert!(refusal(api.lock()).contains(&format!("{name} is stopped")));
        signal_and_wait(worker, Signal::SIGCONT, false);
        assert!(!api.status().unwrap().locked);
        for process in hoard.status().processes {
            assert_eq!(process.resident > 0, process.pid == worker);
        }
        unlock(api, &identity).unwrap();

        api.lock().unwrap();
        signal_and_wait(worker, Signal::SIGSTOP, true);
        assert!(refusal(unlock(api, &identity)).contains(&name));
        signal_and_wait(worker, Signal::SIGCONT, false);
        unlock(api, &identity).unwrap();
        hoard.end();
    });
}

#[test]
fn a_wipe_ends_every_process_and_names_one_that_had_no_pager() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let hoard = Hoard::start(folder, &[], "exec ./hoard workers 2");
        let processes = hoard.status().processes;
        signal_and_wait(processes[1].pid, Signal::SIGSTOP, true);
        stdout_of(&mut hoard.ctl(&["wipe"]));
        for process in processes {
            let memory = std::fs::read(format!("/proc/{}/maps", process.pid));
            assert!(memory.unwrap_or_default().is_empty());
        }
        hoard.end();

        compile(folder, "hoard", &["-static"]);
        let bare = Hoard::start(folder, &["--allow-unprotected"], "exec ./hoard workers 0");
        assert_refused(
            &mut bare.ctl(&["wipe"]),
            1,
            &["not everything is wiped", "(hoard) runs without"],
        );
        bare.end();
    });
}

#[test]
fn time_seals_idle_pages_and_locks_when_no_ping_comes() {
    on_a_fit_host(|folder| {
        compile(folder, "hoard", &[]);
        let idle = Hoard::start(
            folder,
            &["--seal-idle-after=200ms"],
            "exec ./hoard workers 2",
        );
        eventually("the seal", || {
            (idle.status().resident_total <= 3).then_some(())
        });
        assert!(
            refusal(idle.api.lock()).contains("--lock-to")
                && refusal(idle.api.ping()).contains("pinged")
        );
        idle.end();

        let (_, recipient) = Identity::generate();
        let flags = [
            "--api-sock=sock",
            "--lock-to",
            &recipient,
            "--lock-unless-pinged=2s",
        ];
        let mut command = under(&flags, "sleep");
        let _program = integration::signer::Daemon::start(command.arg("1000").current_dir(folder));
        let api = Client::new(folder.join("sock"));
        eventually("the lock", || {
            api.status().ok().filter(|status| status.locked)
        });
        assert!(refusal(api.ping()).contains("too late"));
        let metrics = api.call("GET", "/metrics", "").unwrap();
        for line in ["locked 1", "resident_total 0", "processes 1"] {
            assert!(
                metrics.contains(&format!("\ncryptvmm_clear_{line}\n")),
                "{metrics}"
            );
        }
        api.wipe().unwrap();
    });
}

#[test]
fn flags_that_cannot_be_followed_are_refused() {
    on_a_fit_host(|_| {
        for (flags, status, words) in [
            (&["--lock-to=x"][..], 2, "not an age recipient"),
            (&["--lock-unless-pinged=1s"], 2, "needs --lock-to"),
            (&["--clear-pages=10%"], 2, "only a VM"),
            (&["--arena-file=x"], 2, "only for VMs"),
            (&["--seal-idle-after=0"], 2, "too short"),
            (&["--seal-idle-after=never"], 2, "write off"),
            (&["--clear-pages=2048..1024"], 2, "the least first"),
            (&["--key-root=tpm", "--tpm=/no/tpm"], 1, "/no/tpm"),
        ] {
            assert_refused(&mut under(flags, "true"), status, &[words]);
        }
        if !Path::new(memory_backend::host::KEY_DEVICE).exists() {
            assert_refused(
                &mut under(&["--key-root=cpu"], "true"),
                1,
                &["cryptvmm setup"],
            );
        }
    });
}
