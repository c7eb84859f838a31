//! Random changes of memory give the same errors and contents with `cryptvmm exec` as without.

use std::ops::Range;
use std::path::Path;

use integration::exec::{compile, under};
use integration::{role, run_in_lab};

use super::{SMALLEST, on_a_fit_host};

/// What the program has printed, and the most pages that the kernel has seen resident.
fn transcript(folder: &Path, flags: &[&str], seed: u32, steps: u32) -> (String, usize) {
    let mut command = under(flags, folder.join("transcript"));
    let output = command
        .args([seed, steps].map(|number| number.to_string()))
        .output()
        .unwrap();
    let [said, counts] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        output.status.success(),
        "seed {seed}, {flags:?}: {}: {counts}",
        output.status
    );
    (
        said,
        counts
            .lines()
            .filter(|line| !super::is_about_thrashing(line))
            .map(|count| count.parse().unwrap())
            .max()
            .unwrap(),
    )
}

fn compare(folder: &Path, seeds: Range<u32>, steps: u32) {
    let mut all = String::new();
    for seed in seeds {
        let (plain, unbounded) = transcript(folder, &[], seed, steps);
        let (encrypted, resident) = transcript(folder, SMALLEST, seed, steps);
        for (line, (expected, got)) in plain.lines().zip(encrypted.lines()).enumerate() {
            assert_eq!(got, expected, "seed {seed}, line {line}");
        }
        assert_eq!(plain.len(), encrypted.len());
        assert!(
            resident <= 128 && unbounded > 500,
            "seed {seed}: {resident} and {unbounded}"
        );
        all += &plain;
    }
    for call in ["mmap", "move", "resize", "mprotect", "madvise"] {
        let lines = || all.lines().filter(|line| line.starts_with(call));
        let worked = lines().filter(|line| line.ends_with(": 0")).count();
        assert!(
            0 < worked && worked < lines().count(),
            "{call} must both work and fail"
        );
    }
}

fn compare_in_the_lab(seeds: Range<u32>, steps: u32) {
    match role() {
        None => run_in_lab("lab", |lab| drop(compile(&lab.folder, "transcript", &[]))),
        Some(_) => compare(".".as_ref(), seeds, steps),
    }
}

#[test]
fn on_this_kernel() {
    on_a_fit_host(|folder| {
        compile(folder, "transcript", &[]);
        compare(folder, 1..5, 400);
    });
}

#[test]
#[ignore = "test-lab"]
fn on_the_labs_kernel() {
    compare_in_the_lab(5..6, 200);
}

#[test]
#[ignore = "test-full"]
fn with_many_seeds_on_this_kernel() {
    on_a_fit_host(|folder| {
        compile(folder, "transcript", &[]);
        compare(folder, 100..130, 1000);
    });
}

#[test]
#[ignore = "test-full"]
fn with_many_seeds_on_the_labs_kernel() {
    compare_in_the_lab(200..204, 400);
}
