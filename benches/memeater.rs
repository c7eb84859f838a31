//! Cryptkeeper's microbenchmark, natively: allocate, write, read and free n pages.
//!
//! *Striped* reads from the oldest page to the youngest, so that every one has been sealed;
//! *random* reads n pages chosen at random. Each round times plain memory, then encrypted.

use std::hint::black_box;
use std::time::Instant;

use benches::{Samples, Table};
use memory_backend::{Config, EncryptedMemory, Memory, PAGE_SIZE, PlainMemory};

const SIZE: usize = 1 << 30;
const PAGES: usize = SIZE / PAGE_SIZE;
const WORDS: usize = PAGE_SIZE / 8;
const ROUNDS: usize = 5;

/// Microseconds per page, for all four steps. `words` of each page are written and read.
fn eat<M: Memory>(allocate: impl Fn() -> M, order: &[usize], words: usize) -> f64 {
    let start = Instant::now();
    let memory = allocate();
    #[allow(unsafe_code)]
    // SAFETY: the range is valid while `memory` lives, and nothing else uses it.
    let all = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr().cast::<usize>(), SIZE / 8) };
    for page in 0..PAGES {
        all[page * WORDS..][..words].fill(page + 1);
    }
    let all = black_box(all);
    for &page in order {
        let wrong =
            (all[page * WORDS..][..words].iter()).fold(0, |bits, word| bits | word ^ (page + 1));
        assert_eq!(wrong, 0, "page {page} changed");
    }
    drop(memory);
    start.elapsed().as_secs_f64() * 1e6 / PAGES as f64
}

fn main() {
    let plain = || PlainMemory::new(SIZE).expect("plain memory");
    let encrypted = || EncryptedMemory::new(Config::new(SIZE)).expect("encrypted memory");
    let stats = encrypted().stats();
    let mut table = Table::new(
        "memeater",
        &format!(
            "native, 1 GiB, a Clear of {} pages, {ROUNDS} rounds",
            stats.pages
        ),
        &[
            "Order",
            "Bytes used per page",
            "Plain, µs/page",
            "Encrypted, µs/page",
            "Ratio",
        ],
    );
    let mut rng = fastrand::Rng::with_seed(1);
    let striped: Vec<_> = (0..PAGES).collect();
    let random: Vec<_> = (0..PAGES).map(|_| rng.usize(..PAGES)).collect();
    for (name, order) in [("striped", &striped), ("random", &random)] {
        for words in [WORDS, 1] {
            let round = || (eat(plain, order, words), eat(encrypted, order, words));
            let [base, ours, ratio] = Samples::paired(ROUNDS, round).map(Into::into);
            table.row([name.into(), (words * 8).into(), base, ours, ratio]);
        }
    }
    let share = 100.0 * stats.metadata_bytes as f64 / SIZE as f64;
    println!(
        "\nMetadata: {} KiB, {share:.2}% of the memory",
        stats.metadata_bytes >> 10
    );
}
