//! Builds the Intel lab's relay as a static program, for the library to carry.

use std::env::var;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=relay");
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args(["relay/main.rs", "--crate-name=relay", "--edition=2024"]);
    rustc.args(["--target", &var("TARGET")?, "--out-dir", &var("OUT_DIR")?]);
    rustc.args(["-Copt-level=1", "-Cpanic=abort", "-Cstrip=symbols"]);
    let status = rustc.arg("-Ctarget-feature=+crt-static").status()?;
    Ok(status
        .success()
        .then_some(())
        .ok_or("cannot build the relay")?)
}
