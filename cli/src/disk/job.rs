//! Runs a command that takes long, so that signals and the host's commands reach it.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use control::host::{Kind, enrol};
use control::{Lifecycle, LockSettings, Server, Signals};
use memory_backend::KeyRoot;
use vmm::disk::{Canceller, CommandError, SealedKeys};

use crate::host::protect_own_memory;

/// How long a command has to end by itself after a signal, which wipes its keys.
const ENDING: Duration = Duration::from_secs(2);

/// Does `work` as a job that has the name of its `disk`.
pub fn with_sealed_keys(
    disk: &Path,
    root: KeyRoot,
    work: impl FnOnce(&SealedKeys) -> Result<()>,
) -> Result<()> {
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
    // The thread for signals keeps them from being dropped.
    outcome.and(life.wipe().map_err(Into::into))
}

/// Has a signal end the command that `canceller` is for.
pub fn stop_on_a_signal(canceller: Canceller) -> Result<()> {
    obey(block_signals()?, canceller, None)
}

fn block_signals() -> Result<Signals> {
    Signals::block().context("cannot block signals")
}

fn obey(signals: Signals, canceller: Canceller, life: Option<Lifecycle>) -> Result<()> {
    let to_wipe = life.clone();
    let end = move |_| {
        canceller.ask_to_stop();
        std::thread::sleep(ENDING);
        canceller.cancel(|| {
            drop(to_wipe.as_ref().map(Lifecycle::wipe));
            tracing::error!("{}", CommandError::Cancelled);
            std::process::exit(1);
        });
    };
    Ok(signals.obey_with(move || life.clone(), end)?)
}
