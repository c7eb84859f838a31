//! `cryptvmm ctl unlock`. The identity stays in this process: the VMM gets only the key of this one
//! lock.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use control::{Client, Identity};
use memory_backend::scrubbed_deeply;

use crate::{Usage, forbid_core_dumps};

const MAX_FILE: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// An age identity file, which may have a passphrase; - is stdin
    #[arg(long, value_name = "FILE")]
    identity: PathBuf,
    /// Read its passphrase from this file, and do not ask on the terminal; - is stdin
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub fn run(args: &Args, client: &Client) -> Result<()> {
    let text = args.identity.to_string_lossy().to_ascii_uppercase();
    if text.contains("AGE-SECRET-KEY-") {
        return Err(Usage(
            "--identity takes a file, or - for stdin, and not the key itself".into(),
        )
        .into());
    } else if is_stdin(&args.identity) && args.passphrase_file.as_deref().is_some_and(is_stdin) {
        return Err(Usage("the identity and its passphrase cannot both be stdin".into()).into());
    }
    forbid_core_dumps()?;
    // First, so that nobody types a passphrase for a VM that is not locked.
    let wrapped_key = client.wrapped_key()?;
    scrubbed_deeply(|| {
        let unwrap = || {
            let identity = Identity::parse(&read(&args.identity)?, || passphrase(args))?;
            anyhow::Ok(identity.unwrap(&wrapped_key)?)
        };
        let key = unwrap().with_context(|| format!("identity {}", args.identity.display()))?;
        Ok(client.unlock(&key)?)
    })
}

fn passphrase(args: &Args) -> io::Result<String> {
    let Some(path) = &args.passphrase_file else {
        return rpassword::prompt_password("Passphrase: ").map_err(|error| {
            io::Error::other(format!("{error}. With no terminal, use --passphrase-file."))
        });
    };
    let failed = |error| io::Error::other(format!("{}: {error}", path.display()));
    let text = String::from_utf8(read(path).map_err(failed)?)
        .map_err(|_| failed(io::ErrorKind::InvalidData.into()))?;
    let line = text.trim_start_matches('\u{feff}').lines().next();
    Ok(line.unwrap_or_default().into())
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = if is_stdin(path) {
        // Past the standard buffer, which is never freed and so never wiped.
        io::stdin().as_fd().try_clone_to_owned()?.into()
    } else {
        File::open(path)?
    };
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}
