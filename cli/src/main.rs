//! The `cryptvmm` command.

mod image;
mod lab;
mod messages;

use std::process::ExitCode;

use clap::Parser;

/// Runs virtual machines whose RAM stays encrypted, but for a small working set called Clear.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Build the demo guest from Debian's packages
    Image(image::Args),
    /// Run a command in an emulated host that has KVM
    Lab(lab::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    messages::init();
    let result = match command {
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
