//! Runs a command that holds a disk's key, so that signals and the host's commands reach it.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use control::host::{Kind, enrol};
use control::{Lifecycle, LockSettings, Server, Signals, Subject};
use memory_backend::KeyRoot;
use vmm::disk::{Canceller, CommandError, SealedKeys};

use crate::host::protect_own_memory;

/// How long a command has to end by itself when it is asked to, which wipes its keys. A wipe of the
/// host waits twice as long.
const ENDING: Duration = Duration::from_secs(1);

/// Does `work` as a job that has the name of its `disk`.
pub fn with_sealed_keys<T>(
    disk: &Path,
    root: KeyRoot,
    work: impl FnOnce(&SealedKeys) -> Result<T>,
) -> Result<T> {
    protect_own_memory()?;
    let (signals, canceller) = (block_signals()?, Canceller::default());
    let keys = Arc::new(SealedKeys::new(root, canceller.clone())?);
    let life = Lifecycle::new(keys.clone(), LockSettings::default());
    let listed = enrol(
        Kind::Job,
        &disk
            .file_name()
            .map(OsStr::to_string_lossy)
            .unwrap_or_default(),
    );
    life.follow_host()?;
    let _api = Server::serve_all(&listed, Arc::new(life.clone()))?;
    obey(signals, canceller, Some(life.clone()))?;
    let outcome = work(&keys);
    // The threads that wait for a signal keep them from being dropped.
    let wiped = keys.memory().and_then(|it| Ok(it.wipe()?));
    outcome.and_then(|done| wiped.map(|()| done).map_err(|error| anyhow!(error)))
}

/// Has a signal end the command that `canceller` is for.
pub fn stop_on_a_signal(canceller: Canceller) -> Result<()> {
    obey(block_signals()?, canceller, None)
}

fn block_signals() -> Result<Signals> {
    Signals::block().context("cannot block signals")
}

fn obey(signals: Signals, canceller: Canceller, life: Option<Lifecycle>) -> Result<()> {
    let (to_wipe, to_ask) = (life.clone(), canceller.clone());
    thread::Builder::new().spawn(move || {
        canceller.wait();
        thread::sleep(ENDING);
        canceller.cancel(|| {
            drop(to_wipe.as_ref().map(Lifecycle::wipe));
            tracing::error!("{}", CommandError::Cancelled);
            std::process::exit(1);
        });
    })?;
    Ok(signals.obey_with(move || life.clone(), move |_| to_ask.ask_to_stop())?)
}
