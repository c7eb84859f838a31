//! `cryptvmm ctl`

mod processes;
mod shutdown;
mod table;
mod top;
mod unlock;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use control::{Client, Report};

use crate::Usage;
use crate::messages::print;
pub use table::table;

#[derive(clap::Args)]
pub struct Args {
    /// The API socket of a VM or a program (required)
    // Under the id of Firecracker's flag, it would take that flag's default.
    #[arg(id = "vm_sock", long = "api-sock", value_name = "PATH", global = true)]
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
        /// The new size: a number of 4 KiB pages, or a size such as 4MiB
        #[arg(value_parser = vmm::parse_pages)]
        pages: usize,
    },
    /// Show the sizes, the rates of faults and their latency, each second
    Top {
        /// Stop after this many
        #[arg(long, value_name = "N")]
        lines: Option<NonZero<usize>>,
    },
    /// Empty Clear now
    Seal,
    /// Replace every section key now
    Rekey,
    /// Pause the VM, and leave no page and no key in RAM. It needs no secret
    Lock,
    /// Resume a locked VM
    Unlock(unlock::Args),
    /// Put off the lock of --lock-unless-pinged
    Ping,
    /// Ask the guest to shut down, and wait until the VM has ended
    Shutdown(shutdown::Args),
    /// Destroy the keys and Clear, and end the VM
    Wipe,
}

fn describe(report: &Report) -> String {
    match &report.program {
        Some(program) => processes::describe(report.clear, program),
        None => table(&report.clear),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let missing = || Usage("ctl needs --api-sock PATH, as given to `cryptvmm run`".into());
    let socket = args.api_sock.as_ref().ok_or_else(missing)?;
    let client = Client::new(socket);
    match &args.action {
        Action::Status { json: true } => print(serde_json::to_string(&client.report()?)?)?,
        Action::Status { json: false } => print(describe(&client.report()?))?,
        Action::Resize { pages } => client.resize(*pages)?,
        Action::Top { lines } => top::run(&client, *lines)?,
        Action::Seal => client.seal()?,
        Action::Rekey => client.rekey()?,
        Action::Lock => client.lock()?,
        Action::Unlock(args) => unlock::run(args, &client)?,
        Action::Ping => client.ping()?,
        Action::Shutdown(args) => shutdown::run(args, &client)?,
        Action::Wipe => client.wipe()?,
    }
    Ok(ExitCode::SUCCESS)
}
