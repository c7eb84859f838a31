//! `cryptvmm disk`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use control::Signals;
use control::host::HostRecipients;
use vmm::disk::{Canceller, CreateError, NewDisk};

use crate::progress::Progress;
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make an encrypted disk: LUKS2 with AES-256-XTS
    Create(CreateArgs),
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The file to make. It must not exist
    file: PathBuf,
    /// What the guest sees, such as 10G; the file has 16 MiB more [default: the size of --from]
    #[arg(long, value_name = "SIZE", value_parser = vmm::parse_size)]
    size: Option<usize>,
    /// Copy this raw image or block device into it
    #[arg(long, value_name = "IMAGE")]
    from: Option<PathBuf>,
    /// An age recipient (age1…) who can open it; repeat for more [default: the host's]
    #[arg(long, value_name = "RECIPIENT")]
    to: Vec<String>,
    /// Let the first line of this file open it too; - is stdin
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub fn run(Action::Create(args): Action) -> Result<ExitCode> {
    forbid_core_dumps()?;
    let passphrase = args
        .passphrase_file
        .as_deref()
        .map(control::read_passphrase);
    let passphrase = passphrase.transpose();
    let of_host = (args.to.is_empty() && args.passphrase_file.is_none()).then(HostRecipients::read);
    let of_host = of_host.transpose()?.flatten();
    let disk = NewDisk {
        passphrase: passphrase.context("cannot read the passphrase")?,
        size: args.size.map(|bytes| bytes as u64),
        recipients: of_host.map_or(args.to, |it| it.of_storage()),
        from: args.from,
        ..NewDisk::default()
    };
    remove_on_a_signal(disk.canceller.clone())?;
    let mut progress = Progress::of("encrypting");
    match disk.create(&args.file, |done, all| progress.show(done, all)) {
        Err(error @ (CreateError::Usage(_) | CreateError::Recipient(_))) => {
            return Err(Usage(error.to_string()).into());
        }
        result => drop(result?),
    }
    if let Some(from) = &disk.from {
        tracing::info!("done. {} is still there, in plaintext.", from.display());
    }
    Ok(ExitCode::SUCCESS)
}

fn remove_on_a_signal(draft: Canceller) -> Result<()> {
    let signals = Signals::block().context("cannot block signals")?;
    let end = move |_| {
        draft.cancel(|| {
            tracing::error!("a signal ended the command. No unfinished file is left.");
            std::process::exit(1);
        });
    };
    // SIGUSR1 locks VMs, and may be sent to all of our processes.
    Ok(signals.obey_with(|| None, end)?)
}
