//! For build scripts: builds shared libraries and programs for a program to carry, since
//! `cargo install` installs only that one.
#![allow(dead_code, reason = "each build script uses a part")]

use std::env::{var, vars};
use std::path::PathBuf;
use std::process::Command;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Builds `packages` into `OUT_DIR`, and again whenever their `sources` in the workspace change.
pub fn libraries(packages: &[&str], sources: &[&str]) -> Outcome {
    let file_of = |package: &str| format!("lib{}.so", package.replace('-', "_"));
    build(packages, sources, "", file_of)
}

/// The same for a program that needs no library.
pub fn static_program(package: &str, sources: &[&str]) -> Outcome {
    let flags = "-Ctarget-feature=+crt-static -Cpanic=abort -Copt-level=s";
    build(&[package], sources, flags, str::to_owned)
}

fn build(packages: &[&str], sources: &[&str], flags: &str, file_of: fn(&str) -> String) -> Outcome {
    for source in sources.iter().chain(&["Cargo.lock", "Cargo.toml"]) {
        println!("cargo::rerun-if-changed=../{source}");
    }
    let (out, target) = (PathBuf::from(var("OUT_DIR")?), var("TARGET")?);
    // The outer build has locked its own folder. This one serves all its profiles.
    let folder = out.ancestors().nth(4).unwrap_or(&out).join("carried");
    let mut cargo = Command::new(var("CARGO")?);
    // They get neither the outer build's flags, such as a static libc, nor its linter.
    let outer = [
        "CARGO_CFG",
        "CARGO_ENCODED",
        "CARGO_FEATURE",
        "CARGO_MANIFEST",
        "CARGO_PKG",
        "RUSTC_WORKSPACE",
        "RUSTFLAGS",
    ];
    for (name, _) in vars().filter(|(name, _)| outer.iter().any(|start| name.starts_with(start))) {
        cargo.env_remove(name);
    }
    if !flags.is_empty() {
        cargo.env("RUSTFLAGS", flags);
    }
    let status = cargo
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .args([
            "build",
            "--locked",
            "--profile=carried",
            "--target",
            &target,
        ])
        .args(packages.iter().map(|name| format!("--package={name}")))
        .arg("--target-dir")
        .arg(&folder)
        .status()?;
    status
        .success()
        .then_some(())
        .ok_or("cannot build what is to be carried")?;
    for package in packages {
        let file = file_of(package);
        std::fs::copy(
            folder.join(&target).join("carried").join(&file),
            out.join(&file),
        )?;
    }
    Ok(())
}
