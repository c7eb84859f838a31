//! nginx in the demo guest, one connection per request, at several sizes of Clear and with
//! encryption off. Arguments, if any, are the sizes.
//!
//! It runs on hardware KVM, in a network namespace of its own, where this user has that; and
//! otherwise in the lab, on the instruction clock.

use std::env::{args, current_exe};
use std::io::{stderr, stdout};
use std::process::Command;

use benches::Samples;
use integration::{Guest, built, lab_for, role};
use lab::{Clock, GUEST_ADDRESS};

const SIZES: [usize; 5] = [4096, 1024, 768, 512, 384];
const ROUNDS: usize = 3;

fn main() {
    if let Some(seconds) = role() {
        return measure(&seconds);
    }
    let mut again = vec![current_exe().expect("own path").into_os_string()];
    again.extend(args().skip(1).map(Into::into));
    let succeeded =
        if vmm::kvm::check().is_ok() && memory_backend::host::check_userfaultfd().is_ok() {
            println!("nginx on hardware KVM");
            let mut isolated = Command::new("unshare");
            isolated.args(["--map-root-user", "--net"]).args(again);
            isolated.envs(built().environment("5s"));
            isolated.status().expect("unshare").success()
        } else {
            println!("nginx in the lab: EMULATED, timed on the instruction clock");
            let mut lab = lab_for(again, "1s");
            lab.clock = Clock::Instructions;
            lab.run(&mut stdout(), &mut stderr()).expect("the lab") == 0
        };
    assert!(succeeded, "the benchmark failed");
}

fn measure(duration: &str) {
    let mut sizes: Vec<usize> = args().filter_map(|word| word.parse().ok()).collect();
    if sizes.is_empty() {
        sizes = SIZES.into();
    }
    println!(
        "wrk, one connection at a time; median (range) of {ROUNDS} runs of {duration}\n\n\
         | Clear, pages | Requests/s | Slowdown | Faults per request |\n|---|---|---|---|"
    );
    let plain = Guest::linux(&["--encryption=off"])
        .with_tap()
        .start()
        .booted();
    let (baseline, _) = rounds(duration, || 0);
    println!("| encryption off | {baseline:.0} | 1.00 | |");
    drop(plain);

    let guest = Guest::linux(&["--clear-pages=32768"])
        .with_tap()
        .start()
        .booted();
    for pages in sizes {
        guest.api().resize(pages).expect("resize");
        let (rate, faults) = rounds(duration, || guest.status().faults);
        let slowdown = baseline.median() / rate.median();
        println!("| {pages} | {rate:.0} | {slowdown:.2} | {faults:.1} |");
    }
}

/// Requests per second and faults per request, after one round to warm up.
fn rounds(duration: &str, faults_so_far: impl Fn() -> u64) -> (Samples, Samples) {
    wrk(duration);
    let (mut rates, mut faults) = <(Samples, Samples)>::default();
    for _ in 0..ROUNDS {
        let before = faults_so_far();
        let (requests, rate) = wrk(duration);
        rates.push(rate);
        faults.push((faults_so_far() - before) as f64 / requests);
    }
    (rates, faults)
}

/// The number of requests, and their rate.
fn wrk(duration: &str) -> (f64, f64) {
    let mut wrk = Command::new("wrk");
    wrk.args([
        "-t1",
        "-c1",
        "--timeout=60s",
        "-H",
        "Connection: close",
        "-d",
        duration,
    ]);
    let report = integration::stdout_of(wrk.arg(format!("http://{GUEST_ADDRESS}/")));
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
    let (requests, rate) = (number(" requests in "), number("Requests/sec:"));
    assert!(requests > 0.0, "the guest answered nothing: {report}");
    eprintln!("  ({requests} requests)");
    (requests, rate)
}
