//! Starts a process on the host, and hands it to the engine.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use container_protocol::Process;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::Pid;

use crate::error::{During, Result, refuse};
use crate::proxy::{self, terminal};
use crate::{store, sys};

/// How an engine gets hold of a new process.
#[derive(Clone, Debug, Default)]
pub struct Handover {
    /// A file for its pid.
    pub pid_file: Option<PathBuf>,
    /// A Unix socket that is sent the master of its terminal.
    pub console_socket: Option<PathBuf>,
}

impl Handover {
    pub(super) fn terminal(&self, process: &Process) -> Result<Option<OwnedFd>> {
        match (&self.console_socket, process.terminal) {
            (None, None) => Ok(None),
            (None, Some(_)) => refuse("a process with a terminal needs --console-socket"),
            (Some(_), None) => refuse("--console-socket needs a process with a terminal"),
            (Some(socket), Some(size)) => terminal::hand_over(socket, size)
                .map(Some)
                .during(format_args!("send a terminal to {}", socket.display())),
        }
    }

    pub(super) fn write_pid(&self, pid: Pid) -> Result<()> {
        // containerd takes no newline.
        let text = pid.as_raw_pid().to_string();
        self.pid_file.iter().try_for_each(|file| {
            store::replace(file, text.as_bytes()).during(format_args!("write {}", file.display()))
        })
    }
}

/// The pid namespace of a new process.
pub(super) enum Place {
    /// This process's.
    Beside,
    /// One of its own.
    Apart,
}

/// Forks a process that has all signals blocked and lacks `parents`, and returns once that has said
/// that it is ready.
pub(super) fn spawn<T>(
    place: Place,
    name: &str,
    parents: T,
    body: impl FnOnce(UnixStream) -> u8,
) -> Result<(Pid, T)> {
    let (ours, theirs) = UnixStream::pair().during("make a socket")?;
    let earlier = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .during("block signals")?;
    let child = move || body(theirs);
    let forked = match place {
        Place::Beside => sys::fork((ours, parents), child),
        Place::Apart => sys::fork_apart((ours, parents), child),
    };
    earlier.thread_set_mask().during("unblock signals")?;
    let (pid, (link, parents)) = forked.during(format_args!("start {name}, which needs root"))?;
    proxy::hear(&link, name).map(|()| (pid, parents))
}
