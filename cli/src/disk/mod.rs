//! `cryptvmm disk`

mod args;
mod info;
mod job;

use std::fs::File;
use std::io::{IsTerminal, stdout};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use control::host::{HostRecipients, Kind};
use control::{Client, ClientError};
use vmm::disk::{CommandError, Growth, NewDisk, SealedKeys, Target};

use crate::identity::{To, check_is_no_key, new_passphrase};
use crate::messages::print;
use crate::progress::Progress;
use crate::{Usage, forbid_core_dumps};
pub use args::Action;

/// How long a VM may take to answer, since it syncs the disk.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(action: Action) -> Result<ExitCode> {
    forbid_core_dumps()?;
    act(action)
        .map(|()| ExitCode::SUCCESS)
        .map_err(|error| match error.downcast_ref() {
            Some(CommandError::Usage(_) | CommandError::Recipient(_)) => {
                Usage(error.to_string()).into()
            }
            _ => error,
        })
}

fn act(action: Action) -> Result<()> {
    match action {
        Action::Create(args) => create(args)?,
        Action::Info { disk, json: true } => print(serde_json::to_string(&disk.target().info()?)?)?,
        Action::Info { disk, .. } => print(info::describe(&disk.target().info()?))?,
        Action::Grow { disk, size } => grow(&disk.target(), size as u64)?,
        Action::AddKey {
            disk,
            to,
            new_passphrase_file,
            root,
        } => add_key(
            &disk.with_keys()?,
            root,
            &to,
            new_passphrase_file.as_deref(),
        )?,
        Action::RemoveKey {
            disk,
            to,
            slot,
            root,
        } => {
            let recipients = to.read()?;
            ensure!(
                !recipients.is_empty() || !slot.is_empty(),
                Usage("give --to RECIPIENT, or --slot N".into())
            );
            let target = disk.with_keys()?;
            job::with_sealed_keys(&target.path, root.chosen()?, |keys| {
                Ok(target.remove_key(keys, &recipients, &slot)?)
            })?;
            tracing::info!(
                "removed. Whoever has kept the master key, or an earlier copy of the header, can still read the disk: \
                 only `cryptvmm disk rekey` shuts them out."
            );
        }
        Action::Rekey { disk, root } => {
            let (target, mut progress) = (disk.with_keys()?, Progress::of("rekeying"));
            job::with_sealed_keys(&target.path, root.chosen()?, |keys| {
                Ok(target.rekey(keys, |done, all| progress.show(done, all))?)
            })?;
            tracing::info!("done. Earlier copies of the disk are still under the old key.");
        }
        Action::Export { disk, out, root } => {
            let target = disk.with_keys()?;
            job::with_sealed_keys(&target.path, root.chosen()?, |keys| {
                export(&target, keys, &out)
            })?;
        }
    }
    Ok(())
}

/// With none given and no passphrase, the host's.
fn recipients(to: &To, has_passphrase: bool) -> Result<Vec<String>> {
    let given = to.read()?;
    let of_host = (given.is_empty() && !has_passphrase).then(HostRecipients::read);
    Ok(of_host
        .transpose()?
        .flatten()
        .map_or(given, |it| it.of_storage()))
}

fn add_key(
    target: &Target,
    root: args::Root,
    to: &To,
    passphrase_file: Option<&Path>,
) -> Result<()> {
    let recipients = recipients(to, passphrase_file.is_some())?;
    let passphrase = passphrase_file
        .map(|file| new_passphrase(Some(file), "the disk"))
        .transpose()?;
    let no_recipient = Usage(
        "give --to RECIPIENT or --new-passphrase-file FILE, or first run `cryptvmm setup`".into(),
    );
    ensure!(!recipients.is_empty() || passphrase.is_some(), no_recipient);
    let (count, has_added) = job::with_sealed_keys(&target.path, root.chosen()?, |keys| {
        Ok(target.add_key(keys, &recipients, passphrase.as_deref().map(str::as_bytes))?)
    })?;
    let passphrase = if has_added { "a" } else { "no" };
    tracing::info!(
        "done. It has {count} more among its recipients, and {passphrase} new passphrase."
    );
    Ok(())
}

fn grow(target: &Target, size: u64) -> Result<()> {
    let in_units = info::in_units(size);
    let (mut refusal, request) = match target.grow(size)? {
        Growth::Busy(why, request) => (anyhow!(why), serde_json::to_string(&request)?),
        Growth::Done => {
            tracing::info!(
                "done: it has {in_units}. In a guest, `resize2fs` or its like makes a file system use the room."
            );
            return Ok(());
        }
        Growth::Needless => {
            tracing::info!("this disk has no size, and grows by itself. Nothing was changed.");
            return Ok(());
        }
    };
    for member in keyring::members()
        .iter()
        .filter(|it| matches!(it.kind, Kind::Vm | Kind::Container))
    {
        match Client::new(&member.socket).call_within(
            "PUT",
            "/disks/grow",
            &request,
            Some(PATIENCE),
        ) {
            Ok(reply) if serde_json::from_str::<serde_json::Value>(&reply)?["found"] == true => {
                tracing::info!("done. The {member} sees {in_units}.");
                return Ok(());
            }
            Err(ClientError::Refused(why)) => {
                refusal = anyhow!("{refusal} The {member} says: {why}")
            }
            _ => {}
        }
    }
    Err(refusal)
}

fn export(target: &Target, keys: &SealedKeys, out: &Path) -> Result<()> {
    let mut progress = Progress::of("decrypting");
    let show = |done, all| progress.show(done, all);
    if out != Path::new("-") {
        target.export(keys, out, show)?;
        tracing::info!("done. {} is plaintext.", out.display());
        return Ok(());
    }
    ensure!(
        !stdout().is_terminal(),
        Usage("--out - needs a pipe or a file, and not a terminal".into())
    );
    Ok(target.stream(
        keys,
        &File::from(stdout().as_fd().try_clone_to_owned()?),
        show,
    )?)
}

fn create(args: args::Create) -> Result<()> {
    let passphrase = args
        .passphrase_file
        .as_deref()
        .map(control::read_passphrase);
    let disk = NewDisk {
        recipients: recipients(&args.to, passphrase.is_some())?,
        passphrase: passphrase
            .transpose()
            .context("cannot read the passphrase")?,
        size: args.size.map(|bytes| bytes as u64),
        from: args.from,
        ..NewDisk::default()
    };
    disk.passphrase.as_deref().map_or(Ok(()), check_is_no_key)?;
    job::stop_on_a_signal(disk.canceller.clone())?;
    let mut progress = Progress::of("encrypting");
    disk.create(&args.file, |done, all| progress.show(done, all))?;
    if let Some(from) = &disk.from {
        tracing::info!("done. {} is still there, in plaintext.", from.display());
    }
    Ok(())
}
