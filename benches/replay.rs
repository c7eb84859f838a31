//! Runs each policy on traces from `cryptvmm run --trace`, beside exact FIFO, exact LRU and
//! Belady's optimum with as many frames. Arguments are files, and sizes of Clear.
//!
//! A trace has only the accesses that faulted. So record it with `--policy fifo` in a Clear well
//! below the sizes of interest.

use std::process::ExitCode;

use benches::ideal;
use memory_backend::{Policy, replay};

const SIZES: [usize; 4] = [1024, 768, 512, 384];

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args()
        .skip(1)
        .filter(|w| w != "--bench")
        .collect();
    let mut sizes: Vec<usize> = words.iter().filter_map(|word| word.parse().ok()).collect();
    let files: Vec<_> = words
        .iter()
        .filter(|w| w.parse::<usize>().is_err())
        .collect();
    if files.is_empty() {
        eprintln!("usage: make replay TRACES=\"FILE…\" [SIZES=\"1024 512\"]");
        return ExitCode::from(2);
    } else if sizes.is_empty() {
        sizes = SIZES.into();
    }
    println!(
        "Faults; for adaptive, also the pages that it prefetched\n\n\
         | Trace | Clear | adaptive | Prefetched | fifo | second-chance | lru \
         | Exact FIFO | Exact LRU | Belady |\n|{}",
        "---|".repeat(10)
    );
    for file in files {
        if let Err(error) = rows(file, &sizes) {
            eprintln!("error: {file}: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn rows(file: &str, sizes: &[usize]) -> Result<(), Box<dyn std::error::Error>> {
    let trace = benches::parse_trace(&std::fs::read_to_string(file)?)?;
    let name = std::path::Path::new(file).file_stem().unwrap_or_default();
    for &size in sizes {
        let adaptive = replay(Policy::Adaptive, &trace, size)?;
        let mut cells = vec![size, adaptive.faults, adaptive.prefetched];
        for baseline in [Policy::Fifo, Policy::SecondChance, Policy::Lru] {
            cells.push(replay(baseline, &trace, size)?.faults);
        }
        cells.extend([ideal::fifo, ideal::lru, ideal::belady].map(|f| f(&trace, adaptive.frames)));
        let cells: Vec<_> = cells.iter().map(usize::to_string).collect();
        println!("| {} | {} |", name.display(), cells.join(" | "));
    }
    Ok(())
}
