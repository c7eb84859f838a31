//! `cryptvmm ctl` on several sockets at once.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use control::text::OneLine;
use control::{Client, fan_out};
use serde_json::{Value, json};

use super::action::Action;
use super::processes::describe;
use crate::Usage;
use crate::messages::print;

/// What is done to one socket. It returns what to print.
type Work = Arc<dyn Fn(&Client) -> Result<Value> + Send + Sync>;

/// Each of `paths`, or for a folder the sockets in it, once.
pub fn sockets(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for path in paths {
        match path.is_dir() {
            true => all.extend(in_folder(path).with_context(|| format!("{path:?}"))?),
            false => all.push(path.clone()),
        }
    }
    all.sort();
    all.dedup();
    Ok(all)
}

fn in_folder(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<Result<Vec<_>, _>>()?;
    paths.retain(|path| path.metadata().is_ok_and(|it| it.file_type().is_socket()));
    Ok(paths)
}

pub fn run(action: &Action, sockets: &[PathBuf], patience: Duration) -> Result<()> {
    let as_json = matches!(action, Action::Status { json: true });
    let work: Work = match action {
        Action::Status { json: true } => Arc::new(|vm| Ok(json!(vm.report()?))),
        Action::Status { .. } => {
            Arc::new(|vm| Ok(format!("\n{}\n", describe(&vm.report()?)).into()))
        }
        Action::Lock => Arc::new(|vm| Ok(vm.lock().map(|()| json!("locked"))?)),
        Action::Wipe => Arc::new(|vm| Ok(vm.wipe().map(|()| json!("wiped"))?)),
        Action::Unlock(args) => {
            let unlock = super::unlock::for_many(args)?;
            Arc::new(move |vm| Ok(json!(unlock(vm)?)))
        }
        _ => {
            let refusal = "only status, lock, unlock and wipe take several sockets or a folder";
            return Err(Usage(refusal.into()).into());
        }
    };
    let mut replies = BTreeMap::new();
    let missed = on_all(sockets, &work, patience, |socket, outcome| {
        let name = socket.display().to_string();
        let reply = match outcome {
            Ok(Value::String(text)) if !as_json => {
                return print(format!("{}: {text}", OneLine(name)));
            }
            Ok(reply) => reply,
            Err(error) => {
                tracing::error!("{name}: {error:#}");
                json!({"fault_message": format!("{error:#}")})
            }
        };
        replies.insert(name, reply);
        Ok(())
    })?;
    if as_json {
        print(json!(replies))?;
    } else if sockets.is_empty() {
        tracing::info!("there is no socket there");
    }
    ensure!(missed == 0, "{missed} of {} were missed", sockets.len());
    Ok(())
}

/// Gives each socket a thread, and reports the outcomes as they come. Returns how many failed.
fn on_all(
    sockets: &[PathBuf],
    work: &Work,
    patience: Duration,
    mut report: impl FnMut(&Path, Result<Value>) -> std::io::Result<()>,
) -> Result<usize> {
    // A failure to print must not end the process before all have been reached.
    let (work, mut missed, mut printed) = (Arc::clone(work), 0, Ok(()));
    let clients = sockets.iter().map(Client::new);
    fan_out(
        clients,
        patience,
        move |client| work(&client),
        |index, outcome| {
            let outcome = outcome.unwrap_or_else(|none| Err(none.into()));
            missed += usize::from(outcome.is_err());
            if let Err(error) = report(&sockets[index], outcome) {
                printed = Err(error);
            }
        },
    );
    Ok(printed.map(|()| missed)?)
}
