//! `cryptvmm signer serve`

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use control::{Machine, Recipients, Server, Socket};
use memory_backend::{Protection, scrubbed_deeply};
use nix::sys::signal::Signal;
use signer::{Locker, PrivateKey, Signer, key_file};

use crate::identity::{IdentityFile, passphrase, read};
use crate::run::Signals;
use crate::settings::{KeyRoot, duration};
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct Args {
    /// The socket to sign on. For a guest with --vsock PATH, it is PATH_PORT
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// A key file from `cryptvmm signer import`; repeat for more
    #[arg(long, value_name = "FILE", required = true)]
    key: Vec<PathBuf>,
    /// The age identity for key files that were made with --to; - is stdin
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read the passphrase of the key files, or of the identity, from this file; - is stdin
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// Serve the routes of `cryptvmm ctl` on this socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    /// An age recipient (age1…) who can unlock the signer; repeat for more
    #[arg(long, value_name = "RECIPIENT", requires = "api_sock")]
    lock_to: Vec<String>,
    /// Where the root of the keys that seal the private keys is kept [default: cpu if the key module can be used, else memory]
    #[arg(long, value_enum)]
    key_root: Option<KeyRoot>,
    /// The TPM 2.0: a device, or a simulator's Unix socket or loopback ADDRESS:PORT [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH")]
    tpm: Option<PathBuf>,
    /// Drop those keys from RAM when they go unused for this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    drop_keys_after: Option<Duration>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut protection = Protection::default();
    protection.key_root = args
        .key_root
        .unwrap_or_default()
        .with_tpm(args.tpm.clone())?;
    protection.drop_keys_after = args.drop_keys_after.unwrap_or(protection.drop_keys_after);
    let recipients = (!args.lock_to.is_empty()).then(|| Recipients::parse(&args.lock_to));
    let recipients =
        (recipients.transpose()).map_err(|error| Usage(format!("--lock-to: {error}")))?;
    forbid_core_dumps()?;
    let (signals, signer) = scrubbed_deeply(|| {
        let keys = open_all(args)?;
        // Only now, so that a prompt can be interrupted.
        anyhow::Ok((Signals::block()?, Arc::new(Signer::new(&keys, protection)?)))
    })?;
    if !signer.memory().is_unswappable() {
        tracing::warn!("the memlock limit is low, which is safe only while this host has no swap");
    }

    let (wiped, end) = channel();
    let on_wipe = move || wiped.send(()).unwrap_or_default();
    let locker = Arc::new(Locker::new(Arc::clone(&signer), recipients, on_wipe));
    let socket = Socket::bind_for("signer", &args.socket)?;
    let api_socket = args.api_sock.as_deref().map(Socket::bind).transpose()?;
    let start = |socket| Server::start(socket, Some(Arc::clone(signer.memory())), locker.clone());
    let _api = api_socket.as_ref().map(start).transpose()?;
    let listener = socket.listener()?;
    listener.set_nonblocking(false)?;
    let labels: Vec<_> = signer.keys().map(|key| key.label.clone()).collect();
    thread::Builder::new().spawn(move || signer::serve(&signer, &listener))?;
    thread::Builder::new().spawn(move || {
        while let Ok(Signal::SIGUSR1) = signals.next() {
            lock_in_background(Arc::clone(&locker));
        }
        locker.wipe();
    })?;
    tracing::info!(
        "signing on {} with {}",
        args.socket.display(),
        labels.join(", ")
    );
    end.recv()?;
    tracing::info!("the signer's keys were wiped");
    Ok(ExitCode::SUCCESS)
}

/// A lock may wait for a TPM, and the next signal may be for a wipe.
fn lock_in_background(locker: Arc<Locker>) {
    let report = |error: signer::Error| tracing::error!("SIGUSR1 did not lock: {error}");
    let lock = move || locker.lock_keys().unwrap_or_else(report);
    if let Err(error) = thread::Builder::new().name("lock".into()).spawn(lock) {
        report(error.into());
    }
}

fn open_all(args: &Args) -> Result<Vec<(String, PrivateKey)>> {
    // A file or stdin is read once. On a terminal, each key file may have a passphrase of its own.
    let from_file = OnceCell::new();
    let ask = |path: &Path| match (&args.passphrase_file, from_file.get()) {
        (_, Some(text)) => Ok(String::clone(text)),
        (Some(file), _) => {
            passphrase(Some(file), "").map(|text| from_file.get_or_init(|| text).clone())
        }
        (None, _) => passphrase(None, &format!("The passphrase of {}: ", path.display())),
    };
    let identity = args.identity.as_ref().map(|path| {
        let file = IdentityFile::new(path.clone(), args.passphrase_file.clone())?;
        file.open(|| ask(path))
    });
    let identity = identity.transpose()?;
    let open = |path: &PathBuf| {
        let key = key_file::open(&read(path)?, identity.as_ref(), || ask(path))?;
        anyhow::Ok((key_file::label(path), key))
    };
    let named = |path: &PathBuf| open(path).with_context(|| format!("key file {}", path.display()));
    args.key.iter().map(named).collect()
}
