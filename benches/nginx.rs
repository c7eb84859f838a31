//! nginx in the demo guest, one connection per request, at several sizes of Clear and with
//! encryption off. Arguments, if any, are the sizes.
//!
//! It runs on hardware KVM, in a network namespace of its own, where this user has that; and
//! otherwise in the lab, on the instruction clock. There a guest under load hangs now and then,
//! encrypted or not (docs/lab.md), so rounds are short and the rows that are left start again.

use std::env::{args, current_exe};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use benches::Samples;
use integration::{Guest, built, cryptvmm, role};
use lab::GUEST_ADDRESS;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const SIZES: [usize; 5] = [4096, 1024, 768, 512, 384];
const PLAIN: &str = "off";
const ROUNDS: usize = 3;
/// wrk stops only at multiples of this many seconds.
const WRK_TICK: f64 = 0.1;
/// A guest that thrashes gets fewer requests, so that a round takes about this many seconds.
const LONGEST_ROUND: f64 = 2.0;
const FEWEST_REQUESTS: f64 = 5.0;
/// A hung guest all but stops the lab's clock, and with it these beats.
const BEAT: Duration = Duration::from_millis(50);
const SILENCE: Duration = Duration::from_secs(90);
const ATTEMPTS: usize = 8;

fn main() {
    if let Some(requests) = role() {
        return measure(requests.parse().expect("a number of requests"));
    }
    let mut sizes: Vec<usize> = args().filter_map(|word| word.parse().ok()).collect();
    if sizes.is_empty() {
        sizes = SIZES.into();
    }
    let mut left = vec![PLAIN.to_owned()];
    left.extend(sizes.iter().map(usize::to_string));

    let is_native = vmm::kvm::check().is_ok() && memory_backend::host::check_userfaultfd().is_ok();
    let (place, requests) = if is_native {
        ("on hardware KVM", "20000")
    } else {
        ("in the lab: EMULATED, on the instruction clock", "100")
    };
    println!(
        "nginx {place}\n\
         wrk, one connection at a time; median (range) of {ROUNDS} rounds of up to {requests} \
         requests\n\n\
         | Clear, pages | Requests/s | Slowdown | Faults per request |\n|---|---|---|---|"
    );
    let (mut baseline, mut failures) = (None, 0);
    while !left.is_empty() {
        let mut host = if is_native {
            let mut isolated = Command::new("unshare");
            isolated.args(["--map-root-user", "--net"]);
            isolated
        } else {
            cryptvmm(&["lab", "--clock=instructions", "--timeout=36000", "--"])
        };
        host.arg(current_exe().expect("own path")).args(&left);
        follow(host.envs(built().environment(requests)), |rate, row| {
            let slowdown = *baseline.get_or_insert(rate) / rate;
            let row = row.replace("SLOWDOWN", &format!("{slowdown:.2}"));
            println!("| {} | {row} |", left.remove(0));
            failures = 0;
        });
        if let Some(row) = left.first() {
            failures += 1;
            assert!(!is_native && failures < ATTEMPTS, "row {row} failed");
            eprintln!("The guest hung or failed in row {row}. Starting the lab again.");
        }
    }
}

/// Passes on each row that `host` prints, with its median rate, until it ends or falls silent.
fn follow(host: &mut Command, mut on_row: impl FnMut(f64, &str)) {
    let host = host.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut host = host.spawn().expect("the benchmark's host");
    let output = BufReader::new(host.stdout.take().expect("a pipe"));
    let (sender, lines) = channel();
    thread::spawn(move || (output.lines().map_while(Result::ok)).try_for_each(|l| sender.send(l)));
    let mut patience = integration::PATIENCE;
    while let Ok(line) = lines.recv_timeout(patience) {
        patience = SILENCE;
        if let Some((rate, row)) = line.split_once(' ') {
            on_row(rate.parse().expect("a rate"), row);
        }
    }
    let _ = host.kill();
    let _ = host.wait();
}

fn measure(requests: f64) {
    thread::spawn(|| {
        loop {
            println!();
            thread::sleep(BEAT);
        }
    });
    let boot = |setting| Guest::linux(&[setting]).with_tap().start().booted();
    if args().any(|word| word == PLAIN) {
        let _guest = boot("--encryption=off");
        row(requests, || 0);
    }
    let guest = boot("--clear-pages=32768");
    for pages in args().filter_map(|word| word.parse().ok()) {
        guest.api().resize(pages).expect("resize");
        row(requests, || guest.status().faults);
    }
}

/// Warms up for about as long as a round, then measures.
fn row(requests: f64, faults_so_far: impl Fn() -> u64) {
    let (mut served, mut seconds) = (0.0, WRK_TICK);
    while served < requests && (seconds < LONGEST_ROUND || served < FEWEST_REQUESTS) {
        let count = wrk(seconds).0;
        served += count;
        let wanted = seconds * requests / count.max(1.0);
        let needed = seconds * FEWEST_REQUESTS / count.max(1.0);
        seconds = wanted.min(LONGEST_ROUND).max(needed).max(seconds);
        assert!(seconds < 1000.0, "the guest does not answer");
    }
    let (mut rates, mut faults) = <(Samples, Samples)>::default();
    for _ in 0..ROUNDS {
        let before = faults_so_far();
        let (count, rate) = wrk(seconds);
        assert!(count > 0.0, "the guest answered nothing");
        rates.push(rate);
        faults.push((faults_so_far() - before) as f64 / count);
    }
    println!("{} {rates:.0} | SLOWDOWN | {faults:.1}", rates.median());
}

/// The number of requests in about `seconds`, and their rate.
fn wrk(seconds: f64) -> (f64, f64) {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-c1", "-d1h", "--timeout=20s"]);
    wrk.args(["-H", "Connection: close"]);
    wrk.arg(format!("http://{GUEST_ADDRESS}/"));
    let wrk = wrk.stdout(Stdio::piped()).spawn().expect("wrk");
    // Its own duration is in whole seconds, but once it has started it reports when interrupted.
    while !catches_sigint(wrk.id()) {
        thread::sleep(Duration::from_millis(5));
    }
    thread::sleep(Duration::from_secs_f64(seconds - WRK_TICK / 4.0));
    kill(Pid::from_raw(wrk.id().cast_signed()), Signal::SIGINT).expect("wrk lives");
    let report = wrk.wait_with_output().expect("wrk's report").stdout;
    let report = String::from_utf8_lossy(&report);
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "{report}"
    );
    let number = |marker: &str| -> f64 {
        let line = report.lines().find(|line| line.contains(marker));
        let found =
            line.and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok()));
        found.unwrap_or_else(|| panic!("no {marker:?} in {report}"))
    };
    (number(" requests in "), number("Requests/sec:"))
}

fn catches_sigint(process: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).expect("wrk lives");
    assert!(!status.contains("(zombie)"), "wrk ended early");
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    caught.is_some_and(|hex| u64::from_str_radix(hex.trim(), 16).is_ok_and(|mask| mask & 2 != 0))
}
