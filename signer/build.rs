//! Builds the PKCS#11 module for the library to carry, since `cargo install` installs only programs.

use std::env::var;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=pkcs11/src\ncargo::rerun-if-changed=src/wire.rs");
    let status = Command::new(var("RUSTC")?)
        .args([
            "--edition=2024",
            "--crate-type=cdylib",
            "--crate-name=cryptvmm_pkcs11",
        ])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Clto"])
        .args(["--target", &var("TARGET")?, "--out-dir", &var("OUT_DIR")?])
        .arg("pkcs11/src/lib.rs")
        .status()?;
    Ok((status.success().then_some(())).ok_or("cannot build the PKCS#11 module")?)
}
