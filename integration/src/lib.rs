//! Drives the `cryptvmm` binary and its guests, for tests and benchmarks. Any failure is a panic.
//!
//! A test that runs a vCPU wraps its body in [`in_lab`], which runs the same test again inside
//! the lab.

pub mod cluster;
pub mod containers;
pub mod docker;
pub mod exec;
mod guest;
mod relaunch;
mod rest;
pub mod signer;
mod threads;
pub mod tiny;
mod tpm;

use std::process::Command;
use std::time::{Duration, Instant};

pub use guest::{Guest, Launch, Stream, THRASHING, fetch};
pub use relaunch::{
    Built, built, cryptvmm, in_lab, lab_for, observe_in_lab, role, run_in_lab, this_test,
};
pub use rest::exchange;
pub use threads::{Thread, threads_of, until_at_rest};
pub use tpm::relay_to_tpm;

/// How long any one thing may take. It only has to tell slow from hung.
pub const PATIENCE: Duration = Duration::from_secs(900);

/// Polls until `attempt` has a result.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Runs `command`, which must succeed, and returns its output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|o| String::from_utf8_lossy(&o).into_owned());
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout
}

/// Runs a shell script, which must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    stdout_of(Command::new("sh").args(["-ec", script]))
}
