//! `cryptvmm signer add`, `replace`, `certify`, `remove` and `list`, which act on a running signer.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use memory_backend::scrubbed_deeply;
use signer::{ApiClient, KeyStatus, PrivateKey};

use super::open::{Secrets, attach_certificates, with_certificates};
use crate::forbid_core_dumps;
use crate::messages::print_line;

#[derive(clap::Args)]
struct Running {
    /// The signer's API socket, as given to `cryptvmm signer serve`
    #[arg(long, value_name = "PATH")]
    api_sock: PathBuf,
}

#[derive(clap::Args)]
pub struct PutArgs {
    /// A key file from `cryptvmm signer import` or `generate`
    key: PathBuf,
    /// The key's label [default: the file's name, less the extension]
    #[arg(long)]
    label: Option<String>,
    /// The key's certificate and its chain, in place of any in its file
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    #[command(flatten)]
    secrets: Secrets,
    #[command(flatten)]
    signer: Running,
}

#[derive(clap::Args)]
pub struct CertifyArgs {
    /// The certificate and its chain, in any order. The signer finds the key that they are for
    cert: PathBuf,
    #[command(flatten)]
    signer: Running,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// A label, or an ID that `cryptvmm signer list` shows
    name: String,
    /// Remove only the keys that had this label before the one that has it now
    #[arg(long)]
    retired: bool,
    #[command(flatten)]
    signer: Running,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    signer: Running,
}

impl Running {
    fn client(&self) -> ApiClient {
        ApiClient::new(&self.api_sock)
    }
}

/// `change` is [`ApiClient::add`] or [`ApiClient::replace`].
pub fn put(
    args: &PutArgs,
    change: fn(&ApiClient, &str, PrivateKey) -> Result<(), signer::Error>,
) -> Result<()> {
    forbid_core_dumps()?;
    let client = args.signer.client();
    // Before anybody types a passphrase.
    client.status()?;
    let label = scrubbed_deeply(|| {
        let (own_label, key) = args.secrets.open(&args.key)?;
        let name = || format!("key file {}", args.key.display());
        key.check().with_context(name)?;
        let key = attach_certificates(key, args.cert.as_deref())?;
        let label = args.label.clone().unwrap_or(own_label);
        change(&client, &label, key).with_context(name)?;
        anyhow::Ok(label)
    })?;
    tracing::info!("the signer has the key as {label:?}, until it ends");
    Ok(())
}

pub fn certify(args: &CertifyArgs) -> Result<()> {
    forbid_core_dumps()?;
    let client = args.signer.client();
    let label = with_certificates(&args.cert, |all| client.set_certificates(all))?;
    tracing::info!("the key {label:?} has the certificate, until the signer ends");
    Ok(())
}

pub fn remove(args: &RemoveArgs) -> Result<()> {
    match args.signer.client().remove(&args.name, args.retired)? {
        1 => tracing::info!("removed 1 key"),
        count => tracing::info!("removed {count} keys"),
    }
    Ok(())
}

pub fn list(args: &ListArgs) -> Result<()> {
    let keys = args.signer.client().status()?;
    if args.json {
        return Ok(print_line(serde_json::to_string(&keys)?)?);
    }
    let row = |[id, kind, signatures, expires, label]: [&str; 5]| {
        print_line(format_args!(
            "{id:<40}  {kind:<11}  {signatures:>10}  {expires:<20}  {label}"
        ))
    };
    row(["ID", "TYPE", "SIGNATURES", "CERTIFICATE EXPIRES", "LABEL"])?;
    for key in &keys {
        let (signatures, expires) = (key.signatures.to_string(), expiry(key));
        let state = if key.retired { " (retired)" } else { "" };
        let label = key.label.clone() + state;
        row([&key.id, &key.kind, &signatures, &expires, &label])?;
    }
    Ok(())
}

fn expiry(key: &KeyStatus) -> String {
    key.expires.map_or("-".into(), |seconds| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        humantime::format_rfc3339_seconds(time).to_string()
    })
}
