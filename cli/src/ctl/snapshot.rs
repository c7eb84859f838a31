//! `cryptvmm ctl snapshot`

use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use control::Client;
use serde_json::Value;

use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. A snapshot that is there is replaced
    file: PathBuf,
}

/// A VM that runs is paused for as long as it takes.
pub fn run(args: &Args, client: &Client) -> Result<()> {
    let path = std::path::absolute(&args.file)?;
    let path = path
        .to_str()
        .context("the API takes only paths that are UTF-8")?;
    let read = |route| {
        anyhow::Ok(serde_json::from_str::<Value>(
            &client.call("GET", route, "")?,
        )?)
    };
    let was_running = read("/")?["state"] == "Running";
    client.pause()?;
    let saved = save(client, path);
    if !was_running {
        return saved;
    }
    let resumed = client.resume();
    saved?;
    resumed?;
    let config = read("/vm/config")?;
    let mut drives = config["drives"].as_array().into_iter().flatten();
    if drives.any(|drive| drive["is_read_only"] == false) {
        tracing::warn!(
            "the VM runs on, and once it writes to a disk the snapshot cannot be restored. To \
             keep the two together: `ctl pause`, `ctl snapshot`, and then copy the disks or `ctl wipe`."
        );
    }
    Ok(())
}

fn save(client: &Client, path: &str) -> Result<()> {
    let (mut progress, mut size) = (Progress::of("saving"), None);
    let saved = thread::scope(|scope| {
        let (sender, outcome) = channel();
        scope.spawn(move || sender.send(client.snapshot(path)));
        loop {
            if let Ok(saved) = outcome.recv_timeout(POLL) {
                break saved;
            } else if let Ok(Some((done, all))) = client.snapshot_progress() {
                size = Some(all);
                // The last step is the wait for the disk.
                progress.show(done.min(all - 1), all);
            }
        }
    });
    saved?;
    size.inspect(|&all| progress.show(all, all));
    Ok(())
}
