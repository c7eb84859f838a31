//! How long `podman run` takes to give a container's first output, with crun and with cryptvmm.
//! It runs in the lab, on the instruction clock.

use std::io::{BufRead, BufReader, stderr, stdout};
use std::process::{Command, Stdio};
use std::time::Instant;

use benches::{Cell, Samples, Table, result_path};
use integration::containers::{import, install_engines, set_operators_file, with_engines};
use integration::{built, lab_for, role};
use serde_json::json;

/// The variable that gives the number of rounds, in place of three.
const ROUNDS: &str = "ROUNDS";

fn main() {
    if role().is_some() {
        return measure();
    }
    let mut lab = lab_for(
        vec![std::env::current_exe().expect("own path").into()],
        "bench",
    );
    with_engines(&mut lab);
    (lab.clock, lab.folder) = (lab::Clock::Instructions, result_path(""));
    lab.environment
        .push(("RESULTS".into(), result_path("").into()));
    let rounds = std::env::var_os(ROUNDS).map(|count| (ROUNDS.into(), count));
    lab.environment.extend(rounds);
    assert_eq!(lab.run(&mut stdout(), &mut stderr()).expect("the lab"), 0);
}

fn seconds_to_first_output(runtime: &str, flags: &[&str]) -> f64 {
    let mut podman = Command::new("podman");
    podman
        .args(["--runtime", runtime, "run", "--rm"])
        .args(flags);
    podman
        .args(["busybox", "echo", "up"])
        .stdout(Stdio::piped());
    let (start, mut line) = (Instant::now(), String::new());
    let mut podman = podman.spawn().expect("podman");
    let mut output = BufReader::new(podman.stdout.take().expect("its output"));
    output.read_line(&mut line).expect("a line");
    let seconds = start.elapsed().as_secs_f64();
    assert!(podman.wait().expect("its end").success() && line == "up\n");
    seconds
}

fn measure() {
    install_engines();
    set_operators_file(json!({"allow": ["encryption"]}));
    import("busybox", &[]);
    let cases: [(&str, &str, &[&str]); 3] = [
        ("crun", "crun", &[]),
        (
            "cryptvmm, encryption off",
            "cryptvmm-oci",
            &["--annotation=cryptvmm.encryption=off"],
        ),
        ("cryptvmm, the default Clear", "cryptvmm-oci", &[]),
    ];
    // The lab reads each program from the outer machine once.
    let guest = images::container_guest(false).expect("the guest");
    for file in [&guest.kernel(), &guest.initrd(), &built().binary] {
        std::fs::read(file).expect("a file of the runtime");
    }
    seconds_to_first_output("crun", &[]);
    let round = |_| cases.map(|(_, runtime, flags)| seconds_to_first_output(runtime, flags));
    let count = std::env::var(ROUNDS).map_or(3, |count| count.parse().expect("ROUNDS is a number"));
    let rounds: Vec<_> = (0..count).map(round).collect();
    let method = format!(
        "podman run busybox echo, {count} rounds, in the lab: EMULATED, on the instruction clock"
    );
    let mut table = Table::new(
        "container",
        &method,
        &["Runtime", "First output, s", "Against crun"],
    );
    for (index, (name, ..)) in cases.into_iter().enumerate() {
        let seconds: Samples = rounds.iter().map(|round| round[index]).collect();
        let ratios: Samples = rounds.iter().map(|round| round[index] / round[0]).collect();
        table.row([Cell::from(name), seconds.into(), ratios.into()]);
    }
}
