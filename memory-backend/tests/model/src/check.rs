//! The tests. `MODEL_RUNS` sets how many schedules the sound code gets.

use std::process::Command;
use std::sync::LazyLock;

use crate::bugs::{self, Bug};
use crate::race;

/// Far more schedules than any of the bugs needs.
const PATIENCE: usize = 20_000;

/// The name of the bug that this process has, which may be empty. The test runner's has none at all.
static PLANTED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("PLANTED").ok());

pub fn is_planted(name: &str) -> bool {
    PLANTED.as_deref() == Some(name)
}

/// Runs `check` with a bug, and returns how it failed. A check forks, and a failure may end the
/// process, so it gets a process of its own, which runs the calling test again.
fn failure_of(check: fn(), bug: &str) -> Option<String> {
    if PLANTED.is_some() {
        // At the first panic, for the engine would catch it and go on to wipe.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            crate::sys::exit_now(1);
        }));
        check();
        crate::sys::exit_now(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", &test, "--nocapture"]);
    let output = child.env("PLANTED", bug).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let last_lines = Vec::from_iter(stderr.lines().rev().take(8));
    (!output.status.success()).then(|| format!("{}: {last_lines:#?}", output.status))
}

fn assert_found(check: fn(), bugs: &[Bug]) {
    for bug in bugs {
        let failure = failure_of(check, bug.name).unwrap_or_default();
        let is_found = bug.symptoms.iter().any(|it| failure.contains(it));
        assert!(is_found, "{}: {failure}", bug.name);
    }
}

#[test]
fn no_schedule_of_a_space_loses_a_write_passes_the_bound_or_leaves_plaintext() {
    let check = || race::check(std::env::var("MODEL_RUNS").map_or(200, |it| it.parse().unwrap()));
    if let Some(failure) = failure_of(check, "") {
        panic!("{failure}");
    }
}

#[test]
fn the_model_of_a_space_finds_each_planted_bug() {
    assert_found(|| race::check(PATIENCE), bugs::SPACE);
}

#[test]
fn the_model_of_a_region_finds_each_planted_bug() {
    assert_found(
        || crate::region::model::check(PATIENCE, false),
        bugs::REGION,
    );
}
