//! `cryptvmm ctl snapshot` and `backup`

use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use control::{Client, ClientError};
use serde_json::Value;

use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. A snapshot that is there is replaced
    file: PathBuf,
}

fn for_the_vm(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?.into_os_string().into_string();
    path.ok().context("the API takes only paths that are UTF-8")
}

pub fn back_up(folder: &Path, client: &Client) -> Result<()> {
    let path = for_the_vm(folder)?;
    with_progress(client, || client.backup(&path))
}

/// A VM that runs is paused for as long as it takes.
pub fn run(args: &Args, client: &Client) -> Result<()> {
    let path = for_the_vm(&args.file)?;
    let was_running = client.get::<Value>("/")?["state"] == "Running";
    let config: Value = client.get("/vm/config")?;
    let mut drives = config["drives"].as_array().into_iter().flatten();
    ensure!(
        !was_running || drives.all(|drive| drive["is_read_only"] == true),
        "the VM would run on, and its next write to a disk would make the snapshot useless. Use \
         `ctl backup`, which copies the disks too. Or use `ctl pause` first, and `ctl wipe` afterwards."
    );
    client.pause()?;
    let saved = with_progress(client, || client.snapshot(&path));
    if !was_running {
        return saved;
    }
    let resumed = client.resume();
    saved?;
    Ok(resumed?)
}

/// A backup goes through the memory, and then through the disks.
fn with_progress(
    client: &Client,
    save: impl FnOnce() -> Result<(), ClientError> + Send,
) -> Result<()> {
    let (mut progress, mut size) = (Progress::of("saving"), None);
    let saved = thread::scope(|scope| {
        let (sender, outcome) = channel();
        scope.spawn(move || sender.send(save()));
        loop {
            if let Ok(saved) = outcome.recv_timeout(POLL) {
                break saved;
            } else if let Ok(Some((done, all))) = client.snapshot_progress() {
                if let Some(of_memory) = size.replace(all).filter(|&it| it != all) {
                    progress.show(of_memory, of_memory);
                    progress = Progress::of("copying the disks");
                }
                // The last step is the wait for the disk.
                progress.show(done.min(all - 1), all);
            }
        }
    });
    saved?;
    size.inspect(|&all| progress.show(all, all));
    Ok(())
}
