//! `cryptvmm disk`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use container::{LAYER_FILE, VOLUME_FILE};
use control::Signals;
use control::host::HostRecipients;
use vmm::DiskKeys;
use vmm::disk::{Canceller, CreateError, NewDisk};

use crate::progress::Progress;
use crate::{Usage, forbid_core_dumps, identity};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make an encrypted disk: LUKS2 with AES-256-XTS
    Create(CreateArgs),
    /// Let this host, or more recipients, open a disk or a volume
    AddKey(AddKeyArgs),
}

#[derive(clap::Args)]
pub struct AddKeyArgs {
    /// The disk, or the folder of a volume. It must not be in use
    file: PathBuf,
    /// An age recipient (age1…) who is to open it too; repeat for more [default: the host's]
    #[arg(long, value_name = "RECIPIENT")]
    to: Vec<String>,
    /// An age identity file that opens it now; - is stdin [default: the host's keyring]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read its passphrase from this file, and do not ask on the terminal. With no --identity, it is the disk's
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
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

pub fn run(action: Action) -> Result<ExitCode> {
    forbid_core_dumps()?;
    let done = match action {
        Action::Create(args) => create(args),
        Action::AddKey(args) => add_key(args),
    };
    done.map(|()| ExitCode::SUCCESS)
        .map_err(|error| match error.downcast_ref() {
            Some(CreateError::Usage(_) | CreateError::Recipient(_)) => {
                Usage(error.to_string()).into()
            }
            _ => error,
        })
}

fn add_key(args: AddKeyArgs) -> Result<()> {
    let no_recipient = || Usage("give --to RECIPIENT, or first run `cryptvmm setup`".into());
    let recipients = match args.to.is_empty() {
        true => HostRecipients::read()?
            .ok_or_else(no_recipient)?
            .of_storage(),
        false => args.to,
    };
    let mut keys = DiskKeys::default();
    identity::give_to_disks(&mut keys, args.identity, args.passphrase_file);
    let mut inside = [LAYER_FILE, VOLUME_FILE]
        .map(|name| args.file.join(name))
        .into_iter();
    let file = inside.find(|file| file.is_file()).unwrap_or(args.file);
    Ok(vmm::disk::add_key(&file, &keys, &recipients)?)
}

fn create(args: CreateArgs) -> Result<()> {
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
    disk.create(&args.file, |done, all| progress.show(done, all))?;
    if let Some(from) = &disk.from {
        tracing::info!("done. {} is still there, in plaintext.", from.display());
    }
    Ok(())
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
