//! What the root in the CPU costs beside the root in memory: random faults, and nginx in a guest.
//!
//! Where the key module cannot be used, it runs in the lab, on the instruction clock. Arguments
//! choose the parts: `faults` and `nginx`, or both by default.

use std::env::current_exe;
use std::time::Instant;

use benches::guest::{self, Ram, Trial, Work};
use benches::{Samples, Table, touch};
use integration::{built, cryptvmm, role, stdout_of};
use memory_backend::{Config, EncryptedMemory, KeyRoot, PAGE_SIZE};

const ROLE: &str = "faults";
const ROUNDS: usize = 5;
const PAGES: usize = 16_384;
const FAULTS: usize = 4000;
const COLUMNS: [&str; 4] = ["Work", "Root in memory", "Root in the CPU", "Ratio"];

/// Microseconds for each fault, with either root, and their ratio.
fn time_faults() -> [Samples; 3] {
    let [in_memory, in_cpu] = [KeyRoot::Memory, KeyRoot::Cpu].map(|root| {
        let mut config = Config::new(PAGES * PAGE_SIZE);
        config.protection.key_root = root;
        // The baseline at its best: it never derives a key twice.
        config.protection.drop_keys_after *= 1000;
        let memory = EncryptedMemory::new(config).expect("encrypted memory");
        (0..PAGES).for_each(|page| touch(&memory, page));
        memory
    });
    let mut rng = fastrand::Rng::with_seed(1);
    Samples::paired(ROUNDS, || {
        let order: Vec<_> = (0..FAULTS).map(|_| rng.usize(..PAGES)).collect();
        let time = |memory: &EncryptedMemory| {
            let (before, start) = (memory.stats().faults, Instant::now());
            order.iter().for_each(|&page| touch(memory, page));
            start.elapsed().as_secs_f64() * 1e6 / (memory.stats().faults - before) as f64
        };
        (time(&in_memory), time(&in_cpu))
    })
}

fn faults() {
    let (place, [base, ours, ratio]) = if KeyRoot::Cpu.settle().is_ok() {
        ("native", time_faults())
    } else {
        let mut lab = cryptvmm(&["lab", "--clock=instructions", "--"]);
        lab.arg(current_exe().expect("own path"));
        let times = stdout_of(lab.envs(built().environment(ROLE)));
        let times = serde_json::from_str(&times).expect("the times");
        ("EMULATED, in the lab, on the instruction clock", times)
    };
    let method = format!("{place}; 64 MiB, a Clear of 1024 pages, {ROUNDS} rounds of {FAULTS}");
    let name = "Random faults, µs each".into();
    let row = [name, base.into(), ours.into(), ratio.into()];
    Table::new("cpu-root-faults", &method, &COLUMNS).row(row);
}

fn nginx() {
    let rounds = |ram| [Trial::new(Work::Http, ram); ROUNDS];
    let trials = [Ram::Adaptive(1024), Ram::CpuRoot(1024)].map(rounds);
    let [mut base, mut ours] = <[Samples; 2]>::default();
    guest::run(trials.as_flattened(), |trial, outcome| {
        let each = outcome.seconds * 1e6 / trial.amount as f64;
        match trial.ram {
            Ram::CpuRoot(_) => ours.push(each),
            _ => base.push(each),
        }
    });
    let method = format!("{}; a Clear of 1024 pages, {ROUNDS} rounds", guest::place());
    let ratio = ours.map(|time| time / base.median());
    let name = "nginx, µs a request".into();
    let row = [name, base.into(), ours.into(), ratio.into()];
    Table::new("cpu-root-nginx", &method, &COLUMNS).row(row);
}

fn main() {
    guest::serve_if_relaunched();
    if role().as_deref() == Some(ROLE) {
        return println!("{}", serde_json::json!(time_faults()));
    }
    let words = std::env::args().skip(1).filter(|word| word != "--bench");
    match Vec::from_iter(words).join(" ").as_str() {
        "faults" => faults(),
        "nginx" => nginx(),
        "" | "faults nginx" | "nginx faults" => [faults, nginx].iter().for_each(|part| part()),
        other => {
            eprintln!("error: the parts are faults and nginx, and not {other}");
            std::process::exit(2);
        }
    }
}
