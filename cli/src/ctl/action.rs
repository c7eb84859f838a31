//! What `cryptvmm ctl` can be asked to do.

use std::num::NonZero;

use super::{shutdown, snapshot, unlock};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the size of Clear and the counters
    Status {
        /// Print JSON, as GET /clear does
        #[arg(long)]
        json: bool,
    },
    /// Change the size of Clear, and wait until the new bound holds
    Resize {
        /// The new size: a number of 4 KiB pages, a size such as 4MiB, or a range such as 1024..32768
        #[arg(value_parser = vmm::parse_range)]
        pages: memory_backend::ClearRange,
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
    /// Stop a VM's vCPUs and devices. Unlike a lock, it seals nothing
    Pause,
    /// Undo a pause
    Resume,
    /// Save the VM in one encrypted file, for `cryptvmm run --restore`
    Snapshot(snapshot::Args),
    /// Save the VM and copies of its disks in a folder, for `cryptvmm run --restore`. It runs on while they are copied
    Backup {
        /// The folder to make. It must not exist
        folder: std::path::PathBuf,
    },
    /// Pause a VM, program or signer, and leave no page and no key in RAM. It needs no secret
    Lock,
    /// Undo a lock
    Unlock(unlock::Args),
    /// Put off the lock of --lock-unless-pinged
    Ping,
    /// Ask the guest to shut down, and wait until the VM has ended
    Shutdown(shutdown::Args),
    /// Destroy the keys and Clear, and end the VM, program or signer
    Wipe,
}
