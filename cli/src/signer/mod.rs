//! `cryptvmm signer`
#![forbid(unsafe_code)]

mod import;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Wrap a private key into a key file, under a passphrase or for age recipients
    Import(import::Args),
    /// Sign with key files, for whoever can reach a Unix socket
    Serve(serve::Args),
    /// Write the PKCS#11 module, through which other programs use a signer
    Module {
        /// The shared library to write, or to replace
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
}

pub fn run(action: &Action) -> Result<ExitCode> {
    match action {
        Action::Import(args) => import::run(args)?,
        Action::Serve(args) => return serve::run(args),
        Action::Module { out } => {
            signer::install_module(out)
                .with_context(|| format!("cannot write {}", out.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
