//! `cryptvmm ctl unlock`. The identity stays in this process: the VMM gets only the key of this one
//! lock.

use std::path::PathBuf;

use anyhow::Result;
use control::{Client, ClientError};
use memory_backend::scrubbed_deeply;

use crate::forbid_core_dumps;
use crate::identity::{IdentityFile, passphrase};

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
    let identity = IdentityFile::new(args.identity.clone(), args.passphrase_file.clone())?;
    forbid_core_dumps()?;
    // First, so that nobody types a passphrase for a VM that is not locked.
    let wrapped_key = client.wrapped_key()?;
    scrubbed_deeply(|| Ok(client.unlock(&identity.unwrap(&wrapped_key)?)?))
}

/// For a container that has ended while it was locked. It can then start again.
pub fn ended(args: &Args, record: container::LockRecord) -> Result<()> {
    let identity = IdentityFile::new(args.identity.clone(), args.passphrase_file.clone())?;
    forbid_core_dumps()?;
    scrubbed_deeply(|| identity.unwrap(record.wrapped_key()).map(drop))?;
    Ok(record.lift()?)
}

/// Opens the identity once. The result unlocks one VM, and says what became of it.
pub fn for_many(args: &Args) -> Result<impl Fn(&Client) -> Result<&'static str> + use<>> {
    let file = IdentityFile::new(args.identity.clone(), args.passphrase_file.clone())?;
    forbid_core_dumps()?;
    let ask = || passphrase(args.passphrase_file.as_deref(), "Passphrase: ");
    let identity = scrubbed_deeply(|| file.open(ask))?;
    Ok(move |client: &Client| {
        let wrapped_key = match client.wrapped_key() {
            Err(ClientError::Refused(_)) if !client.status()?.locked => return Ok("not locked"),
            wrapped_key => wrapped_key?,
        };
        scrubbed_deeply(|| anyhow::Ok(client.unlock(&identity.unwrap(&wrapped_key)?)?))?;
        Ok("unlocked")
    })
}
