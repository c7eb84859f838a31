//! How soon the API answers, how soon a restored guest runs, and how the API answers while a guest
//! thrashes. The argument `api` measures only the first, which needs no vCPU.
//!
//! The other two run on hardware KVM where this user has that; and otherwise in the lab, on the
//! instruction clock.

use std::env::args;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use benches::{Cell, Samples, Table};
use integration::{Guest, PATIENCE, built, cryptvmm, exchange, role, sh, stdout_of, tiny};

const STARTS: usize = 101;
const RESTORES: usize = 9;
const REQUESTS: usize = 50;

fn main() {
    if let Some(place) = role() {
        let folder = tempfile::tempdir().expect("a temporary folder");
        std::env::set_current_dir(&folder).expect("chdir");
        restores(&place);
        return thrashing(&place);
    }
    readiness();
    if args().any(|argument| argument == "api") {
        return;
    }
    benches::relaunch_on_kvm();
}

fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// Starts a process, and returns when it has answered `GET /machine-config`, as launchers do.
fn serving(socket: &Path, arguments: &[&str]) -> Child {
    let (mut command, start) = (cryptvmm(arguments), Instant::now());
    command.arg("--api-sock").arg(socket).arg("--level=Warning");
    let child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("it starts");
    while exchange(socket, "GET /machine-config", "").is_err() {
        assert!(start.elapsed() < PATIENCE);
        sleep(Duration::from_micros(50));
    }
    child
}

fn end(mut child: Child) {
    child.kill().and_then(|()| child.wait()).expect("it ends");
}

fn readiness() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (mut ready, mut baseline) = (Samples::default(), Samples::default());
    built();
    for round in 0..STARTS {
        let start = Instant::now();
        let child = serving(&folder.path().join(round.to_string()), &[]);
        ready.push(milliseconds(start));
        end(child);
        let start = Instant::now();
        stdout_of(&mut Command::new("/bin/true"));
        baseline.push(milliseconds(start));
    }
    let method = format!("from exec to the first reply, natively, {STARTS} times");
    let mut table = Table::new("api-ready", &method, &["Program", "ms", "Ratio"]);
    let first = baseline.median();
    for (name, times) in [("/bin/true, to its exit", baseline), ("cryptvmm", ready)] {
        let ratio = ratio(times.median() / first);
        table.row([name.into(), times.into(), ratio]);
    }
}

fn ratio(value: f64) -> Cell {
    Cell::Text(format!("{value:.2}"))
}

/// The guest's first act after a restore is to answer a key that waits for it.
fn restores(place: &str) {
    let recipient = sh("age-keygen -o identity 2>/dev/null; age-keygen -y identity");
    let method =
        format!("from PUT /snapshot/load to the guest's first output, {RESTORES} times, {place}");
    let mut table = Table::new(
        "restore",
        &method,
        &["Memory, MiB", "In the file, MiB", "ms", "Ratio"],
    );
    let mut baseline = None;
    for memory in [256, 2048] {
        // An initrd is loaded sealed, so three quarters of the memory are in use.
        fs::write("initrd", vec![1; memory << 18].repeat(3)).expect("a temporary file");
        fs::write("tiny", tiny::kernel()).expect("a temporary file");
        let mut run = cryptvmm(&[
            "run",
            "--kernel=tiny",
            "--initrd=initrd",
            "--lock-to",
            &recipient,
        ]);
        run.arg(format!("--memory={memory}"));
        let mut original = integration::Launch::new(run).start();
        original.order('x');
        fs::remove_file("initrd").expect("it is there");
        original.ask("PATCH /vm", r#"{"state": "Paused"}"#);
        let files = r#""snapshot_path": "state", "mem_file_path": "memory""#;
        original.ask("PUT /snapshot/create", format!("{{{files}}}"));
        drop(original);

        let (load, mut times) = (
            format!(r#"{{{files}, "resume_vm": true}}"#),
            Samples::default(),
        );
        for _ in 0..RESTORES {
            let mut child = serving("api".as_ref(), &["--identity=identity"]);
            (child.stdin.as_mut().expect("a pipe").write_all(b"y")).expect("it reads");
            let (start, mut answer) = (Instant::now(), [0]);
            let reply = exchange("api".as_ref(), "PUT /snapshot/load", &load).expect("a reply");
            assert_eq!(reply.0, 204, "{}", reply.2);
            (child
                .stdout
                .as_mut()
                .expect("a pipe")
                .read_exact(&mut answer))
            .expect("it answers");
            times.push(milliseconds(start));
            assert_eq!(&answer, b"y");
            end(child);
        }
        let size = fs::metadata("memory").expect("it is there").blocks() >> 11;
        let ratio = ratio(times.median() / *baseline.get_or_insert(times.median()));
        table.row([
            memory.into(),
            Cell::Text(size.to_string()),
            times.into(),
            ratio,
        ]);
    }
}

fn thrashing(place: &str) {
    fs::write("disk", [0; 512]).expect("a temporary file");
    let mut guest = Guest::tiny(&["--clear-pages=128", "--disk=disk"]).start();
    guest.order('w');
    let requests = [
        ("GET /", ""),
        ("GET /clear", ""),
        ("GET /metrics", ""),
        (
            "PATCH /drives/vda",
            r#"{"drive_id": "vda", "path_on_host": "disk"}"#,
        ),
        ("PATCH /vm", r#"{"state": "Paused"}"#),
        ("PATCH /vm", r#"{"state": "Resumed"}"#),
    ];
    let measure = |guest: &Guest| {
        let (faults, mut times) = (guest.status().faults, requests.map(|_| Samples::default()));
        for _ in 0..REQUESTS {
            for ((route, body), times) in requests.iter().zip(&mut times) {
                let start = Instant::now();
                assert!(exchange(&guest.socket(), route, body).expect("a reply").0 < 300);
                times.push(milliseconds(start));
            }
            sleep(Duration::from_millis(5));
        }
        (times, guest.status().faults - faults)
    };
    let (quiet, _) = measure(&guest);
    guest.send("s".repeat(4000));
    let (busy, faults) = measure(&guest);
    let method =
        format!("{REQUESTS} replies of each kind, amid {faults} faults in 128 pages, {place}");
    let mut table = Table::new(
        "api-thrashing",
        &method,
        &["Request", "No faults, ms", "Thrashing, ms"],
    );
    for (((route, body), quiet), busy) in requests.iter().zip(quiet).zip(busy) {
        let name = format!("{route} {}", if *route == "PATCH /vm" { body } else { "" });
        table.row([name.trim().into(), quiet.into(), busy.into()]);
    }
}
