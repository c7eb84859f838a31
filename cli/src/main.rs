//! The `cryptvmm` command.

mod ctl;
mod demo;
mod doctor;
mod image;
mod lab;
mod messages;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Runs virtual machines whose RAM stays encrypted, but for a small working set called Clear.
#[derive(Parser)]
#[command(name = "cryptvmm", version)]
enum Command {
    /// Boot a Linux guest on encrypted RAM
    Run(run::Args),
    /// Look at a running VM, or resize its Clear
    Ctl(ctl::Args),
    /// Boot the demo guest, fetch a page from its nginx, shrink Clear and fetch again
    Demo(demo::Args),
    /// Check whether this host can run VMs and how safe it is, and print the fixes
    Doctor(doctor::Args),
    /// Build the demo guest from Debian's packages
    Image(image::Args),
    /// Run a command in an emulated host that has KVM
    Lab(lab::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    messages::init();
    let result = match command {
        Command::Run(args) => run::run(args),
        Command::Ctl(args) => ctl::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Image(args) => image::run(&args),
        Command::Lab(args) => lab::run(args),
    };
    result.unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

/// An error in the arguments themselves, which has its own exit status.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);
