//! `cryptvmm status`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use control::text::OneLine;
use keyring::{HostStatus, KeyringState, MemberStatus};
use memory_backend::{KeyRoot, PAGE_SIZE};
use nix::unistd::{User, geteuid};

use super::Patience;
use crate::messages::print;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, with each one's socket and counters
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    patience: Patience,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let status = keyring::status(args.patience.timeout);
    print(match args.json {
        true => serde_json::to_string(&status)?,
        false => describe(&status),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn cells(status: &MemberStatus) -> [String; 7] {
    let (member, clear) = (&status.member, status.clear.as_ref().map(|it| &it.clear));
    let user = User::from_uid(member.user.into()).ok().flatten();
    let in_mib = |pages| format!("{:.1} MiB", (pages * PAGE_SIZE) as f64 / f64::from(1 << 20));
    [
        OneLine(&member.name).to_string(),
        member.kind.word().into(),
        status.processes().next().unwrap_or_default().to_string(),
        user.map_or_else(|| member.user.to_string(), |it| it.name),
        clear.map_or("-", |it| it.key_root.clone().into()).into(),
        status.plaintext_pages.map_or("-".into(), in_mib),
        match (&status.trouble, clear) {
            (Some(trouble), _) => format!("{}: {}", status.state, OneLine(trouble)),
            (_, Some(clear)) if !clear.can_lock => {
                format!("{}, and cannot be locked", status.state)
            }
            _ => status.state.into(),
        },
    ]
}

fn table(members: &[MemberStatus]) -> Vec<String> {
    let heading = ["NAME", "KIND", "PID", "USER", "ROOT", "PLAINTEXT", "STATE"].map(String::from);
    let rows = Vec::from_iter([heading].into_iter().chain(members.iter().map(cells)));
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let [names, kinds, ids, users, roots, sizes] = [0, 1, 2, 3, 4, 5].map(width);
    let line = |[name, kind, id, user, root, size, state]: &[String; 7]| {
        format!(
            "{name:names$}  {kind:kinds$}  {id:>ids$}  {user:users$}  {root:roots$}  {size:>sizes$}  {state}"
        )
    };
    rows.iter().map(line).collect()
}

fn describe(status: &HostStatus) -> String {
    let mut lines = match status.members.is_empty() {
        true if geteuid().is_root() => {
            vec!["No VM, container, program or signer is running.".into()]
        }
        true => vec!["This user has no VM, program or signer running.".into()],
        false => table(&status.members),
    };
    let unlisted = |name| {
        format!(
            "{} holds keys or plaintext, and has no socket.",
            OneLine(name)
        )
    };
    lines.extend(status.unlisted.iter().map(unlisted));
    for MemberStatus { member, clear, .. } in &status.members {
        let folders = clear.iter().flat_map(|it| &it.clear.plaintext_folders);
        lines.extend(
            folders.map(|it| format!("The {} writes plaintext to {it:?}.", OneLine(member))),
        );
    }
    lines.push(String::new());
    lines.push(match status.keyring {
        KeyringState::None => "This host is not set up: run `sudo cryptvmm setup`.",
        KeyringState::Stopped => "The host is locked, and its keyring is not running. `sudo cryptvmm unlock` starts it.",
        KeyringState::Locked => "The host is locked: no disk opens and no container starts until `sudo cryptvmm unlock`.",
        KeyringState::Unlocked => "The host is unlocked: its keyring opens disks.",
        KeyringState::Hidden => "Only root and the group kvm can see whether the host is locked.",
        KeyringState::Unknown => "The host's keyring does not answer.",
    }.into());
    lines.extend(
        status
            .is_identity_lost
            .then(|| format!("But {}", keyring::Error::NoIdentity)),
    );
    lines.extend(status.locks_in_seconds.map(|left| match left {
        0 => "The time for a ping has run out.".into(),
        _ => format!(
            "With no ping it locks in {}.",
            humantime::format_duration(Duration::from_secs(left))
        ),
    }));
    let of = if geteuid().is_root() {
        "An"
    } else {
        "Of this user's, an"
    };
    lines.push(format!(
        "{of} image of RAM would now give {}.",
        OneLine(&status.image)
    ));
    let mut reports = status.members.iter().filter_map(|it| it.clear.as_ref());
    if reports.any(|it| it.clear.key_root == KeyRoot::Cpu && !it.clear.locked)
        && doctor::is_in_a_vm()
    {
        lines.push("This host is itself a VM, so the root in the CPU is only as safe as the outer host's memory.".into());
    }
    lines.join("\n")
}
