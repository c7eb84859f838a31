//! Debian's programs give the same results in a Clear far below their memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use control::Client;
use integration::exec::{Nginx, under};
use integration::signer::Daemon;
use integration::{eventually, stdout_of, threads_of};
use nix::sys::signal::Signal;

use super::on_a_fit_host;

const CLEAR: usize = 256;
const ENCRYPTED: &[&str] = &["--clear-pages=256", "--api-sock=sock"];

/// Runs a shell script both ways.
fn assert_same_results(folder: &Path, script: &str, expected: &str) {
    let run = |flags| stdout_of(under(flags, "sh").args(["-ec", script]).current_dir(folder));
    let plain = run(&[]);
    assert!(plain.contains(expected), "{plain}");
    assert_eq!(run(&ENCRYPTED[..1]), plain);
}

fn assert_mostly_sealed(folder: &Path, at_least: usize) {
    let status = Client::new(folder.join("sock")).status().unwrap();
    assert!(
        status.peak <= CLEAR && status.crypt >= at_least,
        "{status:?}"
    );
}

#[test]
fn sqlite3() {
    let script = "sqlite3 :memory: 'create table t as
        select value as id, hex(sha3(value)) as text from generate_series(1, 60000);
        create index by_text on t(text); pragma integrity_check;
        select count(*), hex(sha3(group_concat(id))) from (select id from t order by text)'";
    on_a_fit_host(|folder| assert_same_results(folder, script, "ok\n60000|"));
}

#[test]
fn xz_with_two_threads() {
    let script = "seq 150000 >numbers; xz -T2 -1 --block-size=300KiB <numbers >packed
        sha256sum packed; xz -T2 -d <packed | cmp - numbers && echo same";
    on_a_fit_host(|folder| assert_same_results(folder, script, "same"));
}

#[test]
fn python3_with_threads_and_subprocesses() {
    let script = r#"/usr/bin/python3 -c '
import concurrent.futures, hashlib, multiprocessing, subprocess
ballast = [str(n).encode() * 500 for n in range(4000)]
def digest(first):
    data = b"".join(ballast[first::4])
    theirs = subprocess.run(["sha256sum"], input=data, capture_output=True, env={"PATH": "/usr/bin"})
    assert theirs.stdout.decode().startswith(hashlib.sha256(data).hexdigest())
    return theirs.stdout
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    sums = list(threads.map(digest, range(4)))
with multiprocessing.get_context("fork").Pool(2) as children:
    print(sums, children.map(digest, range(4)) == sums)'"#;
    on_a_fit_host(|folder| assert_same_results(folder, script, "] True"));
}

#[test]
fn redis_through_a_bgsave_and_a_reload() {
    on_a_fit_host(|folder| {
        // It is the same file, and the package with this name would start a service.
        let server = folder.join("redis-server");
        std::os::unix::fs::symlink("/usr/bin/redis-check-rdb", &server).unwrap();
        let cli = |words: &str| {
            let mut cli = Command::new("redis-cli");
            let output = cli
                .args(["-s", "redis.sock"])
                .args(words.split(' '))
                .current_dir(folder)
                .output();
            String::from_utf8(output.unwrap().stdout).unwrap()
        };
        let start = |flags| {
            let settings =
                "--port 0 --unixsocket redis.sock --enable-debug-command yes --logfile log";
            let daemon = Daemon::start(
                under(flags, &server)
                    .args(settings.split(' '))
                    .current_dir(folder),
            );
            eventually("redis", || (cli("ping") == "PONG\n").then_some(()));
            daemon
        };
        let digests = [&[], ENCRYPTED].map(|flags| {
            let _ = fs::remove_file(folder.join("dump.rdb"));
            let mut redis = start(flags);
            assert_eq!(cli("debug populate 20000 key 1000"), "OK\n");
            let saved = cli("debug digest");
            assert!(cli("bgsave").contains("started"));
            cli("flushdb async");
            let is_saved = || cli("info persistence").contains("rdb_bgsave_in_progress:0");
            eventually("the save", || is_saved().then_some(()));
            assert_ne!(cli("debug digest"), saved);
            cli("shutdown nosave");
            assert!(redis.child.wait().unwrap().success());
            eventually("the API's end", || {
                (!folder.join("sock").exists()).then_some(())
            });

            let _redis = start(flags);
            assert_eq!(
                (cli("dbsize"), cli("debug digest")),
                ("20000\n".into(), saved.clone())
            );
            if !flags.is_empty() {
                assert_mostly_sealed(folder, 15 * CLEAR);
            }
            saved
        });
        assert_eq!(digests[0], digests[1]);
    });
}

#[test]
fn nginx_with_two_workers_through_a_reload() {
    on_a_fit_host(|folder| {
        let page: String = (0..50_000).map(|line| format!("{line}\n")).collect();
        fs::write(folder.join("page"), &page).unwrap();
        let mut nginx = Nginx::start(under(ENCRYPTED, lab::nginx().unwrap()), folder);
        let master = nginx.daemon.child.id();
        let workers = || {
            let children = fs::read_to_string(format!("/proc/{master}/task/{master}/children"));
            Vec::from_iter(children.unwrap().split_whitespace().map(String::from))
        };
        let mut before = Vec::new();
        for _ in 0..2 {
            let is_new = |now: &Vec<_>| now.len() == 2 && now.iter().all(|id| !before.contains(id));
            before = eventually("two new workers", || Some(workers()).filter(is_new));
            for url in &nginx.urls {
                let mut curl = Command::new("curl");
                curl.args([
                    "-sk",
                    "--compressed",
                    "--noproxy",
                    "*",
                    &format!("{url}/page?[1-10]"),
                ]);
                assert!(stdout_of(&mut curl).matches(&page).count() == 10);
                let report =
                    stdout_of(Command::new("ab").args(["-n100", "-c20", &format!("{url}/page")]));
                assert!(
                    report.contains("Failed requests:        0") && !report.contains("Non-2xx")
                );
            }
            assert_mostly_sealed(folder, CLEAR);
            for worker in &before {
                assert_privilege_is_confined(worker);
            }
            nginx.daemon.signal(Signal::SIGHUP);
        }
        nginx.daemon.signal(Signal::SIGQUIT);
        assert!(nginx.daemon.child.wait().unwrap().success());
        let messages = nginx.daemon.messages.text();
        assert!(
            messages.lines().all(super::is_about_thrashing),
            "{messages}"
        );
    });
}

/// A worker of root's nginx has dropped its privileges. Its pager has not.
fn assert_privilege_is_confined(worker: &str) {
    let threads = threads_of(worker.parse().unwrap());
    assert_eq!(threads.len(), 2);
    for thread in threads {
        assert!(
            !thread.field("Uid").starts_with("0\t") || thread.field("Seccomp") == "2",
            "{thread:?}"
        );
    }
}
