//! `cryptvmm key-module`: writes out the source of the CPU root's kernel module, or installs it.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

const WHERE_DKMS_LOOKS: &str = concat!("/usr/src/cryptvmm-key-", env!("CARGO_PKG_VERSION"));
const INSTALLER: &str = include_str!("../../scripts/install-module.sh");

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write it to
    #[arg(long, value_name = "DIR", default_value = WHERE_DKMS_LOOKS)]
    out: PathBuf,
    /// Also build it with DKMS, and load it now and at every boot. It takes hardware breakpoints
    /// from debuggers and guests, keeps cores out of deep idle states, keeps SEV-ES and TDX guests
    /// from running, and refuses sleep while it is in use
    #[arg(long, conflicts_with = "out")]
    install: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    ensure!(
        !args.install || nix::unistd::geteuid().is_root(),
        "only root can install the key module"
    );
    let is_new = lab::KeyModule::write_source(&args.out)?;
    if args.install {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", INSTALLER, "install-module", env!("CARGO_PKG_VERSION")]);
        let is_stale = is_new || memory_backend::KeyRoot::Cpu.settle().is_err();
        shell.args([
            if is_new { "new" } else { "same" },
            if is_stale { "stale" } else { "good" },
        ]);
        let status = shell.status().context("cannot run /bin/sh")?;
        ensure!(status.success(), "the key module is not installed");
        tracing::info!("the key module is loaded, and will be at every boot");
    }
    Ok(ExitCode::SUCCESS)
}
