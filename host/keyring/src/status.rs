//! What runs on the host, and what an image of its RAM would give.

use std::collections::HashSet;
use std::time::Duration;

use control::host::{Keyring, KeyringError, KeyringStatus, Kind, is_set_up};
use control::{ClearStatus, ClientError, NoOutcome, Report, fan_out};
use memory_backend::KeyRoot;
use serde::Serialize;
use serde_json::Value;

use crate::members::{Member, members, module_users, server_of};

/// The caller's members, or for root all.
#[derive(Debug, Serialize)]
pub struct HostStatus {
    /// Whether disks can be opened.
    pub keyring: KeyringState,
    /// Whether both copies of the host's identity are gone.
    pub is_identity_lost: bool,
    /// The seconds until the dead man's lock, if the host has one.
    pub locks_in_seconds: Option<u64>,
    /// By kind and name.
    pub members: Vec<MemberStatus>,
    /// The other processes for which the key module holds something.
    pub unlisted: Vec<String>,
    /// What an image of RAM would give now.
    pub image: String,
}

/// How the keyring stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyringState {
    /// The host is not set up.
    None,
    /// It is not running, so the host is locked.
    Stopped,
    /// It has no key.
    Locked,
    /// It opens disks.
    Unlocked,
    /// This user may not ask it.
    Hidden,
    /// It does not answer.
    Unknown,
}

impl KeyringState {
    /// Asks it.
    pub fn now() -> Self {
        Self::of(is_set_up().then(Keyring::status).as_ref())
    }

    fn of(reply: Option<&Result<KeyringStatus, KeyringError>>) -> Self {
        match reply {
            None => Self::None,
            Some(Ok(status)) if status.memory.is_some() => Self::Unlocked,
            Some(Ok(_)) => Self::Locked,
            Some(Err(KeyringError::Locked)) => Self::Stopped,
            Some(Err(KeyringError::Forbidden)) => Self::Hidden,
            Some(Err(_)) => Self::Unknown,
        }
    }

    /// Whether the host is locked, if that is known.
    pub fn is_locked(self) -> Option<bool> {
        match self {
            Self::Locked | Self::Stopped => Some(true),
            Self::Unlocked | Self::None => Some(false),
            Self::Hidden | Self::Unknown => None,
        }
    }
}

/// One member.
#[derive(Debug, Serialize)]
pub struct MemberStatus {
    /// Which.
    #[serde(flatten)]
    pub member: Member,
    /// `running`, `paused`, `stopped` (by a signal), `locked` or `unknown`.
    pub state: &'static str,
    /// All its pages that are plaintext, but for public ones.
    pub plaintext_pages: Option<usize>,
    /// Its reply to `GET /clear`.
    pub clear: Option<Report>,
    /// Why there is none.
    pub trouble: Option<String>,
}

impl MemberStatus {
    fn new(member: Member, report: Result<Report, String>) -> Self {
        let plaintext = |report: &Report| match &report.program {
            Some(program) => program.resident_total + program.unprotected,
            None => report.clear.resident,
        };
        Self {
            member,
            state: match &report {
                Ok(report) if report.clear.locked => "locked",
                Ok(_) => "running",
                Err(_) => "unknown",
            },
            plaintext_pages: report.as_ref().ok().map(plaintext),
            trouble: report.as_ref().err().cloned(),
            clear: report.ok(),
        }
    }

    /// `None` if the member has ended.
    fn ask(member: Member) -> Option<Self> {
        let client = member.client();
        let mut status = match client.report() {
            Err(ClientError::Unreachable { .. } | ClientError::BadReply) if member.has_ended() => {
                return None;
            }
            report => Self::new(member, report.map_err(|error| error.to_string())),
        };
        let is_paused = || {
            client
                .get::<Value>("/")
                .is_ok_and(|it| it["state"] == "Paused")
        };
        status.state = match (status.state, status.member.kind) {
            ("running", Kind::Program) if status.processes().any(is_stopped) => "stopped",
            ("running", Kind::Vm | Kind::Container) if is_paused() => "paused",
            (state, _) => state,
        };
        Some(status)
    }

    /// A program's own come before the one that serves its socket.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        let program = self.clear.iter().filter_map(|it| it.program.as_ref());
        program
            .flat_map(|it| &it.processes)
            .map(|it| it.pid)
            .chain([self.member.pid])
    }
}

fn is_stopped(process: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"));
    status.is_ok_and(|it| it.contains("\nState:\tT"))
}

/// Asks all at once.
pub fn status(patience: Duration) -> HostStatus {
    let (all, mut found) = (members(), Vec::new());
    fan_out(all.clone(), patience, MemberStatus::ask, |place, status| {
        let silent =
            |why: NoOutcome| Some(MemberStatus::new(all[place].clone(), Err(why.to_string())));
        found.extend(status.unwrap_or_else(silent).map(|it| (place, it)));
    });
    found.sort_by_key(|(place, _)| *place);
    let members = Vec::from_iter(found.into_iter().map(|(_, status)| status));

    let reply = is_set_up().then(Keyring::status);
    let keyring = KeyringState::of(reply.as_ref());
    let reply = reply.and_then(Result::ok);
    let mut known = HashSet::<u32>::from_iter(members.iter().flat_map(MemberStatus::processes));
    known.extend(server_of(Keyring::SOCKET.as_ref()).map(|it| it.pid.as_raw_pid().cast_unsigned()));
    let unlisted = module_users(|id| known.contains(&id));
    let memory = reply.as_ref().and_then(|it| it.memory.as_ref());
    HostStatus {
        image: in_an_image(&members, (keyring, memory), unlisted.len()),
        locks_in_seconds: reply.and_then(|it| it.locks_in_seconds),
        is_identity_lost: crate::is_identity_lost(),
        keyring,
        members,
        unlisted,
    }
}

fn in_an_image(
    members: &[MemberStatus],
    (keyring, memory): (KeyringState, Option<&ClearStatus>),
    unlisted: usize,
) -> String {
    let reports = || {
        members
            .iter()
            .filter_map(|it| Some((it, &it.clear.as_ref()?.clear)))
    };
    let pages: usize = reports()
        .map(|(it, clear)| it.plaintext_pages.unwrap_or(0) + clear.exposed)
        .sum();
    let names = |is_meant: &dyn Fn(&ClearStatus) -> bool| {
        let meant = reports().filter(|(_, clear)| is_meant(clear));
        let mut names = Vec::from_iter(meant.map(|(it, _)| it.member.to_string()));
        names.extend(
            memory
                .filter(|it| is_meant(it))
                .map(|_| "the host's disks".into()),
        );
        (!names.is_empty()).then(|| names.join(", "))
    };
    let has_registers = |(it, clear): (&MemberStatus, &ClearStatus)| {
        !clear.locked || it.clear.as_ref().is_some_and(|it| it.program.is_some())
    };
    let is_in_use = memory.is_some() || reports().any(|(_, it)| !it.locked || it.stuck_thread);
    let unknown = members.len() - reports().count()
        + unlisted
        + usize::from(keyring == KeyringState::Unknown);
    let parts = [
        (pages > 0 || is_in_use).then(|| format!("{pages} pages")),
        reports().any(has_registers).then(|| "registers".into()),
        is_in_use.then(|| "a key only if it is in use at that instant".into()),
        names(&|it| it.exposed_disk_keys > 0).map(|names| format!("the disks of {names}")),
        names(&|it| !it.locked && it.key_root == KeyRoot::Memory)
            .map(|names| format!("all of {names}")),
        names(&|it| !it.locked && matches!(it.key_root, KeyRoot::Tpm(_)))
            .map(|names| format!("with access to the TPM all of {names}")),
        names(&|it| it.disk_key_file)
            .map(|names| format!("with the key file on this host the disks of {names}")),
        names(&|it| !it.plaintext_folders.is_empty())
            .map(|names| format!("what the host has cached of the shared folders of {names}")),
        members
            .iter()
            .any(|it| it.member.kind == Kind::Job)
            .then(|| "what any export has decrypted".into()),
        (unknown > 0).then(|| format!("whatever the {unknown} of unknown state hold")),
    ];
    match Vec::from_iter(parts.into_iter().flatten()) {
        parts if parts.is_empty() => "no page and no key".into(),
        parts => parts.join("; "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm(name: &str, root: KeyRoot, change: impl FnOnce(&mut ClearStatus)) -> MemberStatus {
        let mut report = Report::new(Default::default(), root, Default::default());
        change(&mut report.clear);
        let (kind, name, socket) = (Kind::Vm, name.into(), "".into());
        MemberStatus::new(
            Member {
                kind,
                name,
                pid: 1,
                user: 0,
                socket,
            },
            Ok(report),
        )
    }

    #[test]
    fn the_line_on_an_image_leaves_nothing_out() {
        let locked = || vm("a", KeyRoot::Memory, |it| it.locked = true);
        let line = |members: &[_], memory, unlisted| {
            in_an_image(members, (KeyringState::Locked, memory), unlisted)
        };
        assert_eq!(line(&[locked()], None, 0), "no page and no key");
        assert!(line(&[locked()], None, 2).contains("the 2 of unknown state"));
        let weak = vm("b", KeyRoot::Memory, |it| {
            (it.resident, it.exposed) = (3, 4)
        });
        let memory = weak.clear.clone().unwrap().clear;
        assert!(line(&[locked()], Some(&memory), 0).ends_with("all of the host's disks"));
        let said = line(
            &[locked(), weak, vm("c", KeyRoot::Cpu, |it| it.resident = 5)],
            None,
            0,
        );
        assert!(
            said.starts_with("12 pages; registers") && said.ends_with("all of VM b"),
            "{said}"
        );
        let mut silent = locked();
        silent = MemberStatus::new(silent.member, Err("no answer".into()));
        assert!(line(&[silent], None, 0).contains("unknown state"));
    }
}
