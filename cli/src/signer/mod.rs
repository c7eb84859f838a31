//! `cryptvmm signer`
#![forbid(unsafe_code)]

mod create;
mod manage;
mod open;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use signer::ApiClient;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Wrap a private key into a key file, under a passphrase or for age recipients
    Import(create::ImportArgs),
    /// Make a new key straight into a key file
    Generate(create::GenerateArgs),
    /// Print the public half of a key file, as PEM or for SSH
    Public(open::PublicArgs),
    /// Sign with key files, for whoever can reach a Unix socket
    Serve(Box<serve::Args>),
    /// Show a running signer's keys, and how much each has signed
    List(manage::ListArgs),
    /// Give a running signer another key
    Add(manage::PutArgs),
    /// Pass a label to a new key. The old key is retired, and signs on for clients that hold it
    Replace(manage::PutArgs),
    /// Give one of a running signer's keys a new certificate and chain
    Certify(manage::CertifyArgs),
    /// Destroy a key in a running signer. Its key file stays
    Remove(manage::RemoveArgs),
    /// Write the PKCS#11 module, through which other programs use a signer
    Module {
        /// The shared library to write, or to replace
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
}

pub fn run(action: &Action) -> Result<ExitCode> {
    match action {
        Action::Import(args) => create::import(args)?,
        Action::Generate(args) => create::generate(args)?,
        Action::Public(args) => open::public(args)?,
        Action::Serve(args) => return serve::run(args),
        Action::List(args) => manage::list(args)?,
        Action::Add(args) => manage::put(args, ApiClient::add)?,
        Action::Replace(args) => manage::put(args, ApiClient::replace)?,
        Action::Certify(args) => manage::certify(args)?,
        Action::Remove(args) => manage::remove(args)?,
        Action::Module { out } => {
            signer::install_module(out)
                .with_context(|| format!("cannot write {}", out.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
