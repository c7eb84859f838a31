//! `cryptvmm ctl`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use control::{ClearStatus, Client};
use memory_backend::PAGE_SIZE;

use crate::Usage;
use crate::messages::print;

#[derive(clap::Args)]
pub struct Args {
    /// The VM's API socket (required)
    #[arg(long, value_name = "PATH", global = true)]
    api_sock: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the size of Clear and the counters
    Status {
        /// Print JSON, as GET /clear does
        #[arg(long)]
        json: bool,
    },
    /// Change the size of Clear, and wait until the new bound holds
    Resize {
        /// The new size, in 4 KiB pages
        pages: usize,
    },
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let missing = || Usage("ctl needs --api-sock PATH, as given to `cryptvmm run`".into());
    let client = Client::new(args.api_sock.as_ref().ok_or_else(missing)?);
    match args.action {
        Action::Status { json: true } => print(serde_json::to_string(&client.status()?)?)?,
        Action::Status { json: false } => print(table(&client.status()?))?,
        Action::Resize { pages } => client.resize(pages)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The counters, for people.
pub fn table(status: &ClearStatus) -> String {
    let size = |name: &str, pages: usize, meaning: &str| {
        let mib = pages as f64 * PAGE_SIZE as f64 / f64::from(1 << 20);
        format!("{name:<10} {pages:>9}  {mib:>7.1} MiB  {meaning}")
    };
    let count =
        |name: &str, count: u64, meaning: &str| format!("{name:<10} {count:>9}{:15}{meaning}", "");
    [
        size(
            "pages",
            status.pages,
            "the size of Clear: the bound on plaintext",
        ),
        size("resident", status.resident, "plaintext now"),
        size(
            "peak",
            status.peak,
            "the most since the start or the last resize",
        ),
        size("crypt", status.crypt, "ciphertext"),
        count(
            "faults",
            status.faults,
            "pages brought into Clear on demand",
        ),
        count("prefetched", status.prefetched, "pages brought in ahead"),
        count("evictions", status.evictions, "pages taken out of Clear"),
        count(
            "bounced",
            status.bounced,
            "device accesses that stayed out of Clear",
        ),
    ]
    .join("\n")
}
