//! `cryptvmm ctl snapshot`

use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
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
    let was_running = client.get::<Value>("/")?["state"] == "Running";
    let config: Value = client.get("/vm/config")?;
    let mut drives = config["drives"].as_array().into_iter().flatten();
    ensure!(
        !was_running || drives.all(|drive| drive["is_read_only"] == true),
        "the VM would run on, and its next write to a disk would make the snapshot useless. Use \
         `ctl pause` first. After the snapshot, copy the disks before `ctl resume`, or use `ctl wipe`."
    );
    client.pause()?;
    let saved = save(client, path);
    if !was_running {
        return saved;
    }
    let resumed = client.resume();
    saved?;
    Ok(resumed?)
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
