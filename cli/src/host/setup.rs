//! `cryptvmm setup`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use control::Recipients;
use control::host::{HostRecipients, IDENTITY_FILES, Keyring, is_set_up};
use keyring::Operators;
use memory_backend::KeyRoot;
use memory_backend::host::HostFile;
use nix::unistd::{User, geteuid};
use setup::{Change, Choices};
use vmm::settings::{root_of_flags, root_parser};

use super::{need_root, protect_own_memory};
use crate::Usage;
use crate::identity::{To, new_passphrase};
use crate::messages::{print, print_line};

#[derive(clap::Args)]
#[command(
    after_help = "The recipients can unlock the host. On a host that is set up, they replace the earlier ones."
)]
pub struct Args {
    #[command(flatten)]
    to: To,
    /// Ask for a passphrase, in place of the earlier one or of recipients. The first setup does so if there is no --to
    #[arg(long, conflicts_with = "To")]
    passphrase: bool,
    /// Read the first passphrase, or that of --passphrase, from this file; - is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "To")]
    passphrase_file: Option<PathBuf>,
    /// Where this host keeps the root of the keys [default: as it is, else cpu]
    #[arg(long, value_parser = root_parser())]
    key_root: Option<KeyRoot>,
    /// The TPM 2.0 for --key-root tpm [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH")]
    tpm: Option<PathBuf>,
    /// Lock the whole host when this long passes with no `cryptvmm ping`; or "off"
    #[arg(long, value_name = "DURATION")]
    lock_unless_pinged: Option<String>,
    /// Let this user run VMs and programs [default: the one who ran sudo]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The tap to make for that user's guests; or "off" [default: tap0 at the first setup]
    #[arg(long, value_name = "NAME")]
    tap: Option<String>,
    /// Do only what `cryptvmm doctor` asks for: no identity, no keyring and nothing for containers
    #[arg(long, conflicts_with_all = ["To", "passphrase", "passphrase_file", "lock_unless_pinged"])]
    minimal: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Undo all that setup has done. The host's identity is put aside, and not deleted
    #[arg(long, conflicts_with_all = ["To", "passphrase", "passphrase_file", "key_root", "tpm", "lock_unless_pinged", "user", "tap", "minimal"])]
    undo: bool,
}

/// What becomes of the host's identity.
#[derive(Clone, Copy, PartialEq)]
enum ForIdentity {
    Keep,
    Create,
    Change,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.undo {
        return undo(args.dry_run);
    }
    let (choices, recipients) = (args.choices()?, args.recipients()?);
    if !args.dry_run {
        need_root("set up the host")?;
    }
    let (changes, for_identity) = (setup::plan(&choices), args.for_identity(&recipients)?);
    let mut lines = Vec::from_iter(changes.iter().map(|it| it.what.clone()));
    lines.extend(describe(for_identity, &recipients));
    show_plan(&lines, args.dry_run)?;
    setup::notes(&choices)
        .iter()
        .for_each(|note| tracing::warn!("{note}"));
    if args.dry_run {
        return Ok(ExitCode::SUCCESS);
    }

    protect_own_memory()?;
    // First, so that nothing is changed if there is no passphrase.
    let operators = (for_identity != ForIdentity::Keep)
        .then(|| args.operators(recipients))
        .transpose()?;
    changes.iter().try_for_each(apply)?;
    if args.minimal {
        return Ok(ExitCode::SUCCESS);
    }
    match operators {
        Some(operators) if for_identity == ForIdentity::Change => {
            keyring::change_operators(operators)?
        }
        operators => {
            operators.map(keyring::create_identity).transpose()?;
            keyring::tell_members()?;
        }
    }
    keyring::reload()?;
    if for_identity != ForIdentity::Keep {
        print(format!(
            "\nBack up {}, and do so again whenever you change who can unlock.\n\
             It is encrypted. Keep the means to open it away from this host: without them its disks are lost.\n",
            IDENTITY_FILES[0]
        ))?;
    }
    if let Err(error) = images::guest_for_the_engines(false) {
        tracing::warn!(
            "the containers' kernel was not fetched, so the first container will try: {error}"
        );
    }
    print(match Keyring::check_unlocked() {
        Ok(()) => "The host is set up, and unlocked. `sudo cryptvmm lock` locks everything.",
        Err(_) => "The host is set up, and locked. `sudo cryptvmm unlock` unlocks it.",
    })?;
    Ok(ExitCode::SUCCESS)
}

fn apply(change: &Change) -> Result<()> {
    match change.apply() {
        Err(error) if change.is_optional => tracing::warn!("{error}. The rest goes on without it."),
        outcome => outcome?,
    }
    Ok(())
}

fn describe(for_identity: ForIdentity, recipients: &[String]) -> Option<String> {
    let who = match recipients {
        [] => "a passphrase".into(),
        [one] => format!("the holder of {one:.20}…"),
        several => format!("any of {} recipients", several.len()),
    };
    match for_identity {
        ForIdentity::Keep => None,
        ForIdentity::Create => Some(format!(
            "make the host's identity, which {who} opens, and start its keyring"
        )),
        ForIdentity::Change => Some(format!(
            "let only {who} unlock the host, and all that runs on it"
        )),
    }
}

fn show_plan(lines: &[String], is_dry: bool) -> Result<()> {
    print(match (lines.is_empty(), is_dry) {
        (true, _) => "There is nothing to change.",
        (_, true) => "This would:",
        (_, false) => "This will:",
    })?;
    Ok(lines
        .iter()
        .try_for_each(|line| print_line(format!("  - {line}")))?)
}

fn undo(is_dry: bool) -> Result<ExitCode> {
    if !is_dry {
        need_root("undo the setup")?;
    }
    let identity =
        is_set_up().then(|| "stop the keyring, and put the host's identity aside".to_owned());
    let changes = setup::to_undo()?
        .into_iter()
        .map(|what| format!("undo: {what}"));
    let lines = Vec::from_iter(identity.into_iter().chain(changes));
    let running = Vec::from_iter(keyring::members().iter().map(ToString::to_string));
    ensure!(
        lines.is_empty() || running.is_empty(),
        "end these first: {}",
        running.join(", ")
    );
    show_plan(&lines, is_dry)?;
    if !is_dry {
        for file in keyring::retire_identity()? {
            print_line(format!(
                "The host's identity is kept as {}, for the disks that it opens.",
                file.display()
            ))?;
        }
        setup::undo()?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn recipients(&self) -> Result<Vec<String>, Usage> {
        let mut all = self.to.read()?;
        all.sort();
        all.dedup();
        Recipients::parse_any(&all).map_err(|error| Usage(format!("--to: {error}")))?;
        Ok(all)
    }

    fn for_identity(&self, recipients: &[String]) -> Result<ForIdentity> {
        if self.minimal {
            return Ok(ForIdentity::Keep);
        }
        let Some(HostRecipients { operators, .. }) = HostRecipients::read()? else {
            return Ok(ForIdentity::Create);
        };
        let is_lost = keyring::is_identity_lost();
        let is_same = recipients.is_empty() || recipients == operators && !is_lost;
        let unlocked = Keyring::check_unlocked();
        if is_lost && (unlocked.is_err() || is_same && !self.passphrase) {
            return Err(keyring::Error::NoIdentity.into());
        }
        if is_same && !self.passphrase {
            if self.passphrase_file.is_some() {
                ensure!(
                    operators.is_empty(),
                    "this host has recipients. Add --passphrase if a passphrase is to replace them."
                );
                tracing::info!(
                    "the host keeps the passphrase that it has. Add --passphrase to replace it."
                );
            }
            return Ok(ForIdentity::Keep);
        }
        unlocked.context("the recipients cannot be changed now")?;
        if geteuid().is_root()
            && let Some(record) = container::LockRecord::all()?.first()
        {
            anyhow::bail!(
                "the recipients cannot be changed while container {} is locked",
                record.name()
            );
        }
        Ok(ForIdentity::Change)
    }

    fn operators(&self, recipients: Vec<String>) -> Result<Operators> {
        Ok(match recipients.is_empty() {
            true => Operators::Passphrase(new_passphrase(
                self.passphrase_file.as_deref(),
                "this host",
            )?),
            false => Operators::Recipients(recipients),
        })
    }

    fn choices(&self) -> Result<Choices> {
        let mut host_file = HostFile::read()?;
        let root = match root_of_flags(self.key_root.clone(), self.tpm.clone())? {
            KeyRoot::OfTheHost => KeyRoot::chosen()?,
            KeyRoot::Tpm(usual) if self.tpm.is_none() => {
                Some(KeyRoot::Tpm(host_file.tpm.clone().unwrap_or(usual)))
            }
            named => Some(named),
        };
        if let Some(KeyRoot::Tpm(path)) = &root {
            let path = if path.exists() {
                std::path::absolute(path)?
            } else {
                path.clone()
            };
            memory_backend::host::check_tpm(&path)?;
            host_file.tpm = (root != Some(KeyRoot::usual_tpm())).then_some(path);
        }
        host_file.key_root = root.clone().map(|it| <&str>::from(it).into());
        match self.lock_unless_pinged.as_deref() {
            None => {}
            Some("off") => host_file.lock_unless_pinged = None,
            Some(text) => {
                let period = crate::settings::duration(text)
                    .ok()
                    .filter(|it| !it.is_zero());
                let period = period.ok_or(Usage(
                    "--lock-unless-pinged takes a duration such as 10m, or off".into(),
                ))?;
                host_file.lock_unless_pinged = Some(humantime::format_duration(period).to_string());
            }
        }
        let tap = self
            .tap
            .clone()
            .or((!is_set_up()).then(|| "tap0".into()))
            .filter(|it| it != "off");
        tap.iter()
            .try_for_each(|it| setup::check_tap_name(it))
            .map_err(|error| Usage(error.to_string()))?;
        Ok(Choices {
            host_file,
            root: root.unwrap_or(KeyRoot::Cpu),
            user: self.user()?.filter(|it| !it.uid.is_root()),
            tap,
            program: std::env::current_exe()?,
            is_minimal: self.minimal,
        })
    }

    fn user(&self) -> Result<Option<User>> {
        Ok(match (&self.user, std::env::var("SUDO_USER")) {
            (Some(name), _) => Some(
                User::from_name(name)?
                    .ok_or(Usage(format!("--user: there is no user {name:?}")))?,
            ),
            (None, Ok(name)) if geteuid().is_root() => User::from_name(&name)?,
            (None, _) => User::from_uid(geteuid())?,
        })
    }
}
