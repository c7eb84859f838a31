//! Opens key files and certificates, and `cryptvmm signer public`.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use control::text::OneLine;
use memory_backend::scrubbed_deeply;
use signer::{Certificates, PrivateKey, key_file};

use crate::forbid_core_dumps;
use crate::identity::{IdentityFile, passphrase};
use crate::messages::print;

#[derive(clap::Args)]
pub struct PublicArgs {
    /// The key file
    key: PathBuf,
    /// Print a line for authorized_keys, in place of PEM
    #[arg(long)]
    ssh: bool,
    #[command(flatten)]
    secrets: Secrets,
}

/// What opens key files.
#[derive(clap::Args)]
pub struct Secrets {
    /// The age identity for key files that were made with --to; - is stdin
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read the passphrase of the key files, or of the identity, from this file; - is stdin
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub fn public(args: &PublicArgs) -> Result<()> {
    forbid_core_dumps()?;
    let text = scrubbed_deeply(|| {
        let (label, key) = args.secrets.open(&args.key)?;
        let text = if args.ssh {
            key.public_ssh(&label)
        } else {
            key.public_pem()
        };
        text.with_context(|| format!("key file {}", args.key.display()))
    })?;
    Ok(print(text.trim_end())?)
}

impl Secrets {
    /// The key in a file, with its label. Call it on scrubbed stack.
    pub fn open(&self, path: &Path) -> Result<(String, PrivateKey)> {
        Ok(self.open_all(&[path.into()])?.remove(0))
    }

    /// The same for several.
    pub fn open_all(&self, paths: &[PathBuf]) -> Result<Vec<(String, PrivateKey)>> {
        // A file or stdin is read once. On a terminal, each key file may have a passphrase of its own.
        let from_file = OnceCell::new();
        let ask = |path: &Path| match (&self.passphrase_file, from_file.get()) {
            (_, Some(text)) => Ok(String::clone(text)),
            (Some(file), _) => {
                passphrase(Some(file), "").map(|text| from_file.get_or_init(|| text).clone())
            }
            (None, _) => passphrase(
                None,
                &format!("The passphrase of {}: ", OneLine(path.display())),
            ),
        };
        let identity = self.identity.as_ref().map(|path| {
            let file = IdentityFile::new(path.clone(), self.passphrase_file.clone())?;
            file.open(|| ask(path))
        });
        let identity = identity.transpose()?;
        let open = |path: &PathBuf| {
            let file = control::read_secret(path)?;
            let key = key_file::open(&file, identity.as_ref(), || ask(path))?;
            anyhow::Ok((key_file::label(path), key))
        };
        let named =
            |path: &PathBuf| open(path).with_context(|| format!("key file {}", path.display()));
        paths.iter().map(named).collect()
    }
}

/// Runs `action` on the certificates in the file at `path`, and names that in any error.
pub fn with_certificates<T>(
    path: &Path,
    action: impl FnOnce(&Certificates) -> Result<T, signer::Error>,
) -> Result<T> {
    // The file may hold the private key too.
    let certificates =
        scrubbed_deeply(|| anyhow::Ok(Certificates::parse(&control::read_secret(path)?)?));
    let outcome = certificates.and_then(|certificates| Ok(action(&certificates)?));
    outcome.with_context(|| format!("certificate {}", path.display()))
}

/// Gives `key` its certificate and chain from the file at `path`, if there is one.
pub fn attach_certificates(mut key: PrivateKey, path: Option<&Path>) -> Result<PrivateKey> {
    if let Some(path) = path {
        with_certificates(path, |all| key.set_certificates(all))?;
    }
    Ok(key)
}
