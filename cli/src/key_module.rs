//! `cryptvmm key-module`: writes out the source of the CPU root's kernel module.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

const WHERE_DKMS_LOOKS: &str = concat!("/usr/src/cryptvmm-key-", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write it to
    #[arg(long, value_name = "DIR", default_value = WHERE_DKMS_LOOKS)]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    lab::KeyModule::write_source(&args.out)?;
    Ok(ExitCode::SUCCESS)
}
