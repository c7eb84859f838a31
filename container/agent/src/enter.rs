//! A copy of the agent, with one thread, that turns into a process of the container.
//!
//! Its stdin is a socket to the agent. It reads a [`Task`] there, and sends back one byte with the
//! far ends of its streams, and any file for its output. The socket then closes as the program starts,
//! or says why it did not.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use container_protocol::{Container, Process, Started, receive, send};
use rustix::fs::Mode;
use rustix::mount::MountFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use rustix::{pty, stdio, system};

use crate::cgroup::Cgroup;
use crate::error::{Answer, During};
use crate::{files, root, streams, sys};

pub const ARGUMENT: &str = "enter";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The process, the container, and the pid of its first process unless this is to be that.
pub type Task = (Process, Container, Option<i32>);

pub fn run() {
    let Ok(agent) = io::stdin().as_fd().try_clone_to_owned() else {
        return;
    };
    let agent = UnixStream::from(agent);
    let Ok((process, container, first)): io::Result<Task> = receive(&agent) else {
        return;
    };
    let ends = enter(&process, &container, first)
        .and_then(|()| open_streams(&process, first.is_none()).during("open stdio"))
        .and_then(|mut ends| {
            if let Some(path) = container.output.as_ref().filter(|_| first.is_none()) {
                ends.push(open_output(path).during(format_args!("open {path:?} for the output"))?);
            }
            Ok(ends)
        });
    let passed = pass(&agent, ends.as_deref().unwrap_or_default()).during("pass on stdio");
    // As in runc, the filter comes as late as it can. With new privileges allowed, it needs ours.
    let filter = |is_its_turn: bool| match is_its_turn && !container.seccomp.is_empty() {
        true => sys::filter_calls(&container.seccomp).during("filter the system calls"),
        false => Ok(()),
    };
    let ready = ends
        .and(passed)
        .and_then(|()| filter(!process.no_new_privileges))
        .and_then(|()| drop_privileges(&process))
        .and_then(|()| filter(process.no_new_privileges));
    let _ = send(
        &agent,
        &ready.map_or_else(Started::Failed, |()| execute(&process)),
    );
}

fn enter(process: &Process, container: &Container, first: Option<i32>) -> Answer<()> {
    let score = process.oom_score_adj.to_string();
    fs::write("/proc/self/oom_score_adj", score).during("set oom_score_adj")?;
    process::setsid().during("start a session")?;
    Cgroup::of(&container.id).join()?;
    match first {
        None => {
            let ipc = if container.shares_ipc {
                0
            } else {
                libc::CLONE_NEWIPC
            };
            sys::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWCGROUP | libc::CLONE_NEWUTS | ipc)
                .during("make namespaces")?;
            system::sethostname(container.hostname.as_bytes()).during("set the host name")?;
            let domain = container.domainname.as_deref().unwrap_or("(none)");
            system::setdomainname(domain.as_bytes()).during("set the domain name")?;
            files::set_sysctls(&container.sysctls)?;
            root::make(container, &process.cwd)
        }
        Some(first) => ["cgroup", "ipc", "uts", "mnt"]
            .into_iter()
            .try_for_each(|kind| {
                let namespace = File::open(format!("/proc/{first}/ns/{kind}"));
                let namespace = namespace.during("find the container")?;
                thread::move_into_link_name_space(namespace.as_fd(), None)
                    .during("join the container")
            }),
    }
}

/// Returns the far ends: a terminal's master, or three pipes. The first terminal is the console too.
fn open_streams(process: &Process, is_first: bool) -> io::Result<Vec<OwnedFd>> {
    let (near, far): ([OwnedFd; 3], _) = if let Some(size) = process.terminal {
        let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        streams::resize(&master, size);
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        process::ioctl_tiocsctty(&slave)?;
        if is_first {
            let name = pty::ptsname(&master, Vec::new())?;
            let name = Path::new(OsStr::from_bytes(name.as_bytes()));
            files::bind(name, "/dev/console".as_ref(), MountFlags::empty())?;
        }
        (
            [slave.try_clone()?, slave.try_clone()?, slave],
            vec![master],
        )
    } else {
        let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let far = vec![input.1.into(), output.0.into(), errors.0.into()];
        ([input.0.into(), output.1.into(), errors.1.into()], far)
    };
    // So that the user can open /dev/stdout.
    near.iter()
        .try_for_each(|end| fchown(end, Some(process.uid), None))?;
    stdio::dup2_stdin(&near[0])?;
    stdio::dup2_stdout(&near[1])?;
    stdio::dup2_stderr(&near[2])?;
    Ok(far)
}

fn open_output(path: &Path) -> io::Result<OwnedFd> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(File::options().append(true).create(true).open(path)?.into())
}

fn pass(agent: &UnixStream, ends: &[OwnedFd]) -> rustix::io::Result<()> {
    let ends: Vec<_> = ends.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&ends));
    sendmsg(
        agent,
        &[IoSlice::new(&[0])],
        &mut attached,
        SendFlags::empty(),
    )
    .map(drop)
}

fn drop_privileges(process: &Process) -> Answer<()> {
    for &(resource, soft, hard) in &process.rlimits {
        sys::set_limit(resource, soft, hard)
            .during(format_args!("set the limit {resource} to {soft}:{hard}"))?;
    }
    process::umask(Mode::from_raw_mode(process.umask));
    let known = thread::capabilities(None).during("read the capabilities")?;
    let set = |bits| CapabilitySet::from_bits_retain(bits) & known.permitted;
    let each = |bits: u64| {
        (0..64)
            .map(move |bit| set(bits & 1 << bit))
            .filter(|it| !it.is_empty())
    };
    let wanted = process.capabilities;
    let change_user = || {
        each(!wanted.bounding).try_for_each(thread::remove_capability_from_bounding_set)?;
        thread::set_keep_capabilities(true)?;
        let groups: Vec<_> = process.groups.iter().map(|&id| Gid::from_raw(id)).collect();
        thread::set_thread_groups(&groups)?;
        thread::set_thread_gid(Gid::from_raw(process.gid))?;
        thread::set_thread_uid(Uid::from_raw(process.uid))
    };
    change_user().during("change the user")?;
    let sets = CapabilitySets {
        effective: set(wanted.effective),
        permitted: set(wanted.permitted),
        inheritable: set(wanted.inheritable),
    };
    thread::set_capabilities(None, sets).during("set the capabilities")?;
    // The kernel lets no other be ambient.
    each(wanted.ambient & wanted.permitted & wanted.inheritable)
        .try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))
        .during("set the ambient capabilities")?;
    if process.no_new_privileges {
        thread::set_no_new_privs(true).during("forbid new privileges")?;
    }
    process::chdir(&process.cwd).during(format_args!("change to {}", process.cwd.display()))
}

/// Returns only if it fails.
fn execute(process: &Process) -> Started {
    let program = process.args.first().map_or("", String::as_str);
    let mut command = Command::new(program);
    command.args(process.args.iter().skip(1)).env_clear();
    command.env("PATH", PATH).env("HOME", home(process.uid));
    command.envs(process.env.iter().filter_map(|pair| pair.split_once('=')));
    let error = command.exec();
    let status = if error.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    };
    Started::NotExecuted(status, format!("cannot run {program:?}: {error}"))
}

fn home(uid: u32) -> String {
    let users = fs::read("/etc/passwd").unwrap_or_default();
    let home_in = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, _, _, home, ..] if id.parse() == Ok(uid) => Some(home.to_owned()),
        _ => None,
    };
    let found = String::from_utf8_lossy(&users).lines().find_map(home_in);
    found.unwrap_or_else(|| "/".into())
}
