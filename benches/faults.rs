//! What one random fault costs, with its eviction, natively: beside a bare userfaultfd loop, and in
//! a large region beside a small one.

use std::time::Instant;

use benches::{Samples, Table, bare, touch};
use memory_backend::{Config, EncryptedMemory, Memory, PAGE_SIZE};

const SMALL: usize = (256 << 20) / PAGE_SIZE;
const LARGE: usize = (8 << 30) / PAGE_SIZE;
const FAULTS: usize = 30_000;
const ROUNDS: usize = 9;

/// Every page has ciphertext, so every fault opens one and seals one.
fn filled(pages: usize) -> EncryptedMemory {
    let memory = EncryptedMemory::new(Config::new(pages * PAGE_SIZE)).expect("encrypted memory");
    (0..pages).for_each(|page| touch(&memory, page));
    memory
}

/// Microseconds for each fault.
fn time_faults(memory: &EncryptedMemory, order: &[usize]) -> f64 {
    let (before, start) = (memory.stats().faults, Instant::now());
    order.iter().for_each(|&page| touch(memory, page));
    start.elapsed().as_secs_f64() * 1e6 / (memory.stats().faults - before) as f64
}

fn main() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |pages| -> Vec<_> { (0..FAULTS).map(|_| rng.usize(..pages)).collect() };
    let mut table = Table::new(
        "faults",
        &format!("native, a Clear of 1024 pages, {ROUNDS} rounds of {FAULTS} random writes"),
        &["Ours", "Baseline", "Ours, µs", "Baseline, µs", "Ratio"],
    );
    let mut compare = |names: [&str; 2], round: &mut dyn FnMut() -> (f64, f64)| {
        let [base, ours, ratio] = Samples::paired(ROUNDS, round);
        let [name, baseline] = names.map(Into::into);
        table.row([name, baseline, ours.into(), base.into(), ratio.into()]);
    };

    let small = filled(SMALL);
    compare(["256 MiB", "a bare loop"], &mut || {
        let order = random(SMALL);
        let base = bare::time_faults(SMALL, small.stats().pages, &order);
        (base, time_faults(&small, &order))
    });
    let large = filled(LARGE);
    assert_eq!(large.size(), 32 * small.size());
    // Keys are dropped when idle, so both start each round as a steady load would have left them.
    compare(["8 GiB", "256 MiB"], &mut || {
        let mut steady = |memory, pages| {
            time_faults(memory, &random(pages));
            time_faults(memory, &random(pages))
        };
        (steady(&small, SMALL), steady(&large, LARGE))
    });
}
