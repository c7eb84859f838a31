//! `cryptvmm signer import`

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use control::Recipients;
use memory_backend::scrubbed_deeply;
use signer::{PrivateKey, key_file};

use crate::identity::{passphrase, read};
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct Args {
    /// The private key: PEM or DER, with PKCS#1, SEC1 or PKCS#8 inside; - is stdin. It is only read
    key: PathBuf,
    /// The key file to make. Its name, less the extension, is the key's label
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// An age recipient (age1…) who can open the key file; repeat for more. With none, it gets a passphrase
    #[arg(long, value_name = "RECIPIENT", conflicts_with = "passphrase_file")]
    to: Vec<String>,
    /// Read the key file's new passphrase from this file, and do not ask on the terminal
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// Likewise the passphrase that the private key has now
    #[arg(long, value_name = "FILE")]
    key_passphrase_file: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let (original, out) = (args.key.display(), args.out.display());
    let recipients = (!args.to.is_empty()).then(|| Recipients::parse(&args.to));
    let recipients = (recipients.transpose()).map_err(|error| Usage(format!("--to: {error}")))?;
    ensure!(
        args.out.symlink_metadata().is_err(),
        "{out} exists, and is left alone. Choose another name."
    );
    forbid_core_dumps()?;
    scrubbed_deeply(|| {
        let parse = || {
            let file = args.key_passphrase_file.as_deref();
            let ask = || {
                let renamed = |error: io::Error| error.to_string().replace("--pass", "--key-pass");
                passphrase(file, "The private key's passphrase: ")
                    .map_err(|e| io::Error::other(renamed(e)))
            };
            let key = PrivateKey::parse(&read(&args.key)?, &ask)?;
            key.check()?;
            anyhow::Ok(key)
        };
        let key = parse().with_context(|| format!("key {original}"))?;
        let recipients = recipients.map_or_else(|| new_passphrase(args), Ok)?;
        key_file::create(&args.out, &key, &recipients)
            .with_context(|| format!("cannot write {out}"))
    })?;
    tracing::info!("wrote {out}. The original is as it was: keep it off this machine.");
    Ok(())
}

fn new_passphrase(args: &Args) -> Result<Recipients> {
    let ask =
        |prompt| passphrase(args.passphrase_file.as_deref(), prompt).context("the new passphrase");
    let text = ask("A passphrase for the key file: ")?;
    ensure!(!text.is_empty(), "the new passphrase is empty");
    ensure!(
        args.passphrase_file.is_some() || ask("The same again: ")? == text,
        "the two passphrases differ"
    );
    Ok(Recipients::passphrase(text))
}
