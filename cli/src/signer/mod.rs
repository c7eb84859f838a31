//! `cryptvmm signer`

mod import;
mod serve;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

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
            module(out).with_context(|| format!("cannot write {}", out.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// By a rename, since programs may have the old one mapped.
fn module(out: &Path) -> Result<()> {
    let is_ours = |old: Vec<u8>| memchr::memmem::find(&old, b"cryptvmm-pkcs11: ").is_some();
    anyhow::ensure!(
        !out.exists() || out.is_file() && std::fs::read(out).is_ok_and(is_ours),
        "it exists and is not our module, so it is left alone"
    );
    let draft = draft(out, signer::MODULE)?;
    (draft.as_file()).set_permissions(PermissionsExt::from_mode(0o644))?;
    Ok(draft.persist(out).map(drop)?)
}

/// A file of mode 0600 beside `path`, with `contents` on the disk.
fn draft(path: &Path, contents: &[u8]) -> Result<NamedTempFile> {
    let path = std::path::absolute(path)?;
    let mut file = NamedTempFile::new_in(path.parent().context("it is a folder")?)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}
