//! `cryptvmm unlock`, here or over SSH.
//!
//! Over SSH, the host's end prints one line with its challenge, and reads one line with the answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use container::LockRecord;
use keyring::{Challenge, Outcome, Unlocking};
use memory_backend::scrubbed_deeply;

use super::{Patience, Tally, protect_own_memory};
use crate::identity::{IdentityFile, passphrase};
use crate::messages::print_line;

/// Starts the line of the challenge, which may follow what a login prints.
const MARK: &str = "cryptvmm-unlock-1 ";
/// The most that either end reads of the other.
const LONGEST: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// An operator's age identity file; - is stdin. Leave it out if the host has a passphrase
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read the passphrase of the host, or of that file, from this file; - is stdin
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// Unlock that host through ssh, and not this one. The identity and the passphrase stay here
    #[arg(long, value_name = "[USER@]HOST")]
    ssh: Option<String>,
    /// Use sudo there, which must not ask for a password
    #[arg(long, requires = "ssh")]
    sudo: bool,
    /// Be the host's end of --ssh, on stdin and stdout
    #[arg(long, hide = true, conflicts_with_all = ["identity", "passphrase_file", "ssh"])]
    for_ssh: bool,
    #[command(flatten)]
    patience: Patience,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let identity = args
        .identity
        .clone()
        .map(|path| IdentityFile::new(path, args.passphrase_file.clone()));
    let identity = identity.transpose()?;
    protect_own_memory()?;
    let answer_here = |challenge: &Challenge| {
        let ask = |prompt| move || passphrase(args.passphrase_file.as_deref(), prompt);
        scrubbed_deeply(|| {
            let identity = identity
                .as_ref()
                .map(|file| file.open(ask("The identity's passphrase: ")));
            Ok(challenge.answer(
                identity.transpose()?.as_ref(),
                ask("The host's passphrase: "),
            )?)
        })
    };
    match &args.ssh {
        Some(host) => through_ssh(host, args, answer_here),
        None if args.for_ssh => on_this_host(args, ask_the_other_end),
        None => on_this_host(args, answer_here),
    }
}

fn on_this_host(
    args: &Args,
    answer: impl FnOnce(&Challenge) -> Result<String>,
) -> Result<ExitCode> {
    // Those of containers that have ended while they were locked.
    let records = if nix::unistd::geteuid().is_root() {
        LockRecord::all()?
    } else {
        Vec::new()
    };
    let records = Vec::from_iter(
        records
            .into_iter()
            .filter(|it| container::api_socket_of(it.id()).is_err()),
    );
    let (wrapped_keys, mut tally) = (
        Vec::from_iter(records.iter().map(LockRecord::wrapped_key)),
        Tally::default(),
    );
    let unlocking = Unlocking::begin(&wrapped_keys, args.patience.timeout, |it| tally.add(it));
    if unlocking.is_needed() {
        let answer = answer(&unlocking.challenge)?;
        let opened = unlocking.finish(&answer, |it| tally.add(it))?;
        for (record, is_opened) in records.into_iter().zip(opened) {
            let name = format!("container {}", record.name());
            let result = match is_opened {
                true => record.lift().map_err(io::Error::other),
                false => Err(io::Error::other("its lock is for other recipients")),
            };
            let result = result.map(|()| "may start again").map_err(Into::into);
            tally.add(Outcome { name, result });
        }
    }
    if !nix::unistd::geteuid().is_root() && control::host::Keyring::check_unlocked().is_err() {
        ensure!(
            tally.all > 0 && !args.for_ssh,
            "only root can unlock the host. Use sudo, or with --ssh add --sudo."
        );
        tracing::info!("the host's keyring is not unlocked by this. Only root can do that.");
    }
    tally.finish("there is nothing to unlock")
}

fn ask_the_other_end(challenge: &Challenge) -> Result<String> {
    writeln!(io::stdout(), "\n{MARK}{}", serde_json::json!(challenge))?;
    let mut line = String::new();
    io::stdin().lock().take(LONGEST).read_line(&mut line)?;
    serde_json::from_str(&line)
        .ok()
        .context("the host stays locked, since it has been sent no key")
}

fn through_ssh(
    host: &str,
    args: &Args,
    answer: impl FnOnce(&Challenge) -> Result<String>,
) -> Result<ExitCode> {
    let mut ssh = Command::new("ssh");
    ssh.args(["-T", "--", host])
        .args(if args.sudo { &["sudo", "-n"][..] } else { &[] });
    let timeout = format!("--timeout={}ms", args.patience.timeout.as_millis());
    ssh.args(["cryptvmm", "unlock", "--for-ssh", &timeout]);
    let mut ssh = ssh
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run ssh")?;
    let (to_host, from_host) = ssh
        .stdin
        .take()
        .zip(ssh.stdout.take())
        .context("ssh has no pipes")?;
    let mut once = Some((answer, to_host));
    let relay = |line: io::Result<Vec<u8>>| {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match line
            .strip_prefix(MARK)
            .and_then(|json| Some((json, once.take()?)))
        {
            Some((json, (answer, mut to_host))) => {
                let challenge = serde_json::from_str(json)
                    .ok()
                    .context("the host has another release of cryptvmm")?;
                Ok(writeln!(
                    to_host,
                    "{}",
                    serde_json::json!(answer(&challenge)?)
                )?)
            }
            None if line.is_empty() => Ok(()),
            None => anyhow::Ok(print_line(line)?),
        }
    };
    let relayed = BufReader::new(from_host.take(LONGEST))
        .split(b'\n')
        .try_for_each(relay);
    drop(once);
    let status = ssh.wait()?;
    relayed?;
    Ok(u8::from(!status.success()).into())
}
