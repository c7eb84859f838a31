//! `cryptvmm signer import` and `generate`, which make key files.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use control::Recipients;
use memory_backend::{host, scrubbed_deeply};
use nix::sys::mman::{MlockAllFlags, mlockall};
use signer::{KeyType, PrivateKey, key_file};

use super::open::attach_certificates;
use crate::identity::{self, new_passphrase};
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct ImportArgs {
    /// The private key: PEM, DER, PKCS#12 or OpenSSH's format; - is stdin. It is only read
    key: PathBuf,
    #[command(flatten)]
    new: NewFile,
    /// Read the passphrase that the private key has now from this file, and do not ask on the terminal
    #[arg(long, value_name = "FILE")]
    key_passphrase_file: Option<PathBuf>,
    /// The key's certificate and its chain, to keep in the key file
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct GenerateArgs {
    /// The kind of key
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_enum,
        ignore_case = true,
        default_value = "p256"
    )]
    kind: Kind,
    #[command(flatten)]
    new: NewFile,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    #[value(alias = "ecdsa", alias = "p-256")]
    P256,
    #[value(alias = "p-384")]
    P384,
    Ed25519,
    #[value(alias = "rsa-2048")]
    Rsa2048,
    #[value(alias = "rsa", alias = "rsa-3072")]
    Rsa3072,
    #[value(alias = "rsa-4096")]
    Rsa4096,
}

#[derive(clap::Args)]
struct NewFile {
    /// The key file to make. Its name, less the extension, is the key's label
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    to: identity::To,
    /// With no recipient, the key file gets a passphrase. Read it from this file, and do not ask on the terminal
    #[arg(long, value_name = "FILE", conflicts_with = "To")]
    passphrase_file: Option<PathBuf>,
}

pub fn import(args: &ImportArgs) -> Result<()> {
    let parse = || {
        let prompt = "The private key's passphrase: ";
        let ask = || match &args.key_passphrase_file {
            Some(file) => control::read_passphrase(file),
            None => identity::ask(prompt.into(), "--key-passphrase-file"),
        };
        let key = PrivateKey::parse(&control::read_secret(&args.key)?, &ask)?;
        key.check()?;
        anyhow::Ok(key)
    };
    args.new.write(|| {
        let key = parse().with_context(|| format!("key {}", args.key.display()))?;
        attach_certificates(key, args.cert.as_deref())
    })?;
    let out = args.new.out.display();
    tracing::info!("wrote {out}. The original is as it was: keep it off this machine.");
    Ok(())
}

pub fn generate(args: &GenerateArgs) -> Result<()> {
    let kind = match args.kind {
        Kind::P256 => KeyType::P256,
        Kind::P384 => KeyType::P384,
        Kind::Ed25519 => KeyType::Ed25519,
        Kind::Rsa2048 => KeyType::Rsa2048,
        Kind::Rsa3072 => KeyType::Rsa3072,
        Kind::Rsa4096 => KeyType::Rsa4096,
    };
    // Under a limit, the memory that a passphrase takes to stretch could not be had.
    if host::can_lock_any_size() {
        let all = MlockAllFlags::MCL_CURRENT | MlockAllFlags::MCL_FUTURE;
        mlockall(all).context("cannot lock memory against swap")?;
    } else {
        ensure!(
            !host::has_swap(),
            "this host has swap, which the new key could reach. Run this as root, or with \
             `ulimit -l unlimited`, so that it can lock its memory."
        );
    }
    args.new.write(|| Ok(PrivateKey::generate(kind)?))?;
    let out = args.new.out.display();
    tracing::info!(
        "wrote {out}, the only copy of the key. `cryptvmm signer public` prints its public half."
    );
    Ok(())
}

impl NewFile {
    fn write(&self, make: impl FnOnce() -> Result<PrivateKey>) -> Result<()> {
        let out = self.out.display();
        let recipients = Recipients::parse_any(&self.to.read()?);
        let recipients = recipients.map_err(|error| Usage(format!("--to: {error}")))?;
        ensure!(
            self.out.as_os_str() != "-",
            "--out needs a file, since its name is the key's label"
        );
        ensure!(
            self.out.symlink_metadata().is_err(),
            "{out} exists, and is left alone. Choose another name."
        );
        forbid_core_dumps()?;
        scrubbed_deeply(|| {
            let key = make()?;
            let recipients = recipients.map_or_else(|| self.new_passphrase(), Ok)?;
            key_file::create(&self.out, &key, &recipients)
                .with_context(|| format!("cannot write {out}"))
        })
    }

    fn new_passphrase(&self) -> Result<Recipients> {
        let text = new_passphrase(self.passphrase_file.as_deref(), "the key file")?;
        Ok(Recipients::passphrase(text))
    }
}
