//! The specification's process, as the agent takes it.

use std::path::{Path, PathBuf};

use container_protocol::{Capabilities, Process, Size};
use nix::sys::signal::Signal;
use oci_spec::runtime as oci;

use super::sharing::refuse_any;
use super::{read_json, read_spec};
use crate::error::{Error, Result, refuse};

/// In the order of the kernel's numbers.
pub(super) const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID \
    SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER \
    SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE \
    SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN \
    SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
const LIMITS: &str = "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE \
    NICE RTPRIO RTTIME";
/// The starts of the names of the engines' own AppArmor profiles. Those guard the host, as the VM does.
const USUAL_PROFILES: [&str; 5] = [
    "containers-default-",
    "cri-containerd.",
    "crio-default",
    "docker-default",
    "unconfined",
];
const LAST_SIGNAL: i32 = 64;

/// How a process for `exec` differs from the container's own.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// A file with the whole process, as in `config.json`.
    pub file: Option<PathBuf>,
    /// The program and its arguments.
    pub args: Vec<String>,
    /// More variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The working directory.
    pub cwd: Option<PathBuf>,
    /// The user, and perhaps the group.
    pub user: Option<(u32, Option<u32>)>,
    /// Whether it gets a terminal.
    pub terminal: bool,
}

pub(crate) fn for_exec(bundle: &Path, changes: &Changes) -> Result<Process> {
    let own = read_spec(bundle)?.process().clone();
    let mut own = own.ok_or_else(|| Error::Refused("config.json needs a process".into()))?;
    let mut process = match &changes.file {
        Some(file) => read_json(file)?,
        None => own.set_terminal(None).set_args(None).clone(),
    };
    if process.capabilities().is_none() {
        process.set_capabilities(own.capabilities().clone());
    }
    if !changes.args.is_empty() {
        process.set_args(Some(changes.args.clone()));
    }
    if let Some(cwd) = &changes.cwd {
        process.set_cwd(cwd.clone());
    }
    if let Some((uid, gid)) = changes.user {
        let gid = gid.unwrap_or(process.user().gid());
        process.user_mut().set_uid(uid).set_gid(gid);
    }
    if changes.terminal {
        process.set_terminal(Some(true));
    }
    process
        .env_mut()
        .get_or_insert_default()
        .extend_from_slice(&changes.env);
    convert(&process)
}

pub(super) fn convert(process: &oci::Process) -> Result<Process> {
    let args = process.args().clone().unwrap_or_default();
    let (env, user) = (process.env().clone().unwrap_or_default(), process.user());
    let groups = user.additional_gids().clone().unwrap_or_default();
    if args.is_empty() {
        return refuse("process.args is empty: give a command");
    } else if args.iter().chain(&env).any(|text| text.contains('\0')) {
        return refuse("process.args and process.env cannot hold a NUL byte");
    } else if let Some(at) = env.iter().position(|pair| !pair.contains('=')) {
        return refuse(format_args!("process.env[{at}] is not NAME=VALUE"));
    } else if process.cwd().is_relative() {
        return refuse(format_args!(
            "process.cwd: {:?} is not absolute",
            process.cwd()
        ));
    } else if [user.uid(), user.gid()]
        .iter()
        .chain(&groups)
        .any(|&id| id == u32::MAX)
    {
        return refuse("process.user: 4294967295 is no user or group");
    }
    let is_usual =
        |name: &str| name.is_empty() || USUAL_PROFILES.iter().any(|it| name.starts_with(it));
    let profile = process.apparmor_profile().as_deref();
    refuse_any([
        (
            "an AppArmor profile of its own",
            !profile.is_none_or(is_usual),
        ),
        ("process.scheduler", process.scheduler().is_some()),
        ("process.ioPriority", process.io_priority().is_some()),
    ])?;
    let limit = |limit: &oci::PosixRlimit| {
        let number = number_in(LIMITS, limit.typ().to_string().strip_prefix("RLIMIT_")?)?;
        Some((number, limit.soft(), limit.hard()))
    };
    let cells = |number: u64| u16::try_from(number).unwrap_or(u16::MAX);
    let size = process.console_size().map(|size| Size {
        rows: cells(size.height()),
        columns: cells(size.width()),
    });
    Ok(Process {
        args,
        env,
        cwd: process.cwd().clone(),
        uid: user.uid(),
        gid: user.gid(),
        groups,
        umask: user.umask().unwrap_or(0o022),
        capabilities: process
            .capabilities()
            .as_ref()
            .map(capabilities)
            .unwrap_or_default(),
        rlimits: process
            .rlimits()
            .iter()
            .flatten()
            .filter_map(limit)
            .collect(),
        no_new_privileges: process.no_new_privileges().unwrap_or(false),
        oom_score_adj: process.oom_score_adj().unwrap_or(0),
        terminal: (process.terminal() == Some(true)).then(|| size.unwrap_or_default()),
    })
}

fn number_in(list: &str, name: &str) -> Option<u32> {
    let mut numbered = (0..).zip(list.split(' '));
    numbered.find_map(|(number, known)| (known == name).then_some(number))
}

fn capabilities(sets: &oci::LinuxCapabilities) -> Capabilities {
    let bits = |set: &Option<oci::Capabilities>| {
        let number = |one: &oci::Capability| number_in(CAPABILITIES, &one.to_string());
        set.iter()
            .flatten()
            .filter_map(number)
            .map(|number| 1_u64 << number)
            .sum()
    };
    Capabilities {
        bounding: bits(sets.bounding()),
        effective: bits(sets.effective()),
        permitted: bits(sets.permitted()),
        inheritable: bits(sets.inheritable()),
        ambient: bits(sets.ambient()),
    }
}

/// Reads a signal: `15`, `TERM` or `SIGTERM`, in either case.
pub fn parse_signal(text: &str) -> Result<i32> {
    let upper = text.to_ascii_uppercase();
    let name = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper));
    let by_name = name.parse::<Signal>().map(|signal| signal as i32);
    match text.parse().ok().or(by_name.ok()) {
        Some(number @ 0..=LAST_SIGNAL) => Ok(number),
        _ => refuse(format_args!(
            "{text:?} is not a signal. Use a name, or 0 to {LAST_SIGNAL}."
        )),
    }
}
