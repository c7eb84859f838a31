//! Starts the container's processes, and stands between each and the host.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use container_protocol::{
    Container, Control, Errand, Exited, Process, Reason, Seen, Started, receive, send,
};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::move_into_link_name_space;

use crate::cgroup::Cgroup;
use crate::enter::{self, Task};
use crate::error::Answer;
use crate::{errands, look, streams, sys};

/// The argument that makes this program the first process of a pod.
pub const PAUSE: &str = "pause";

/// The far end of each stream that the host has yet to attach to, with its process's pidfd.
type Waiting = HashMap<(u32, u8), (OwnedFd, Arc<OwnedFd>)>;

pub struct Processes {
    pub container: Container,
    pub cgroup: Cgroup,
    /// The pid of the container's own process.
    first: OnceLock<i32>,
    /// The file that gets that process's output, if the host does not.
    output: Mutex<Option<(u32, Arc<File>)>>,
    waiting: Mutex<Waiting>,
}

impl Processes {
    pub fn new(container: Container) -> Self {
        Self {
            cgroup: Cgroup::of(&container.id),
            container,
            first: OnceLock::new(),
            output: Mutex::default(),
            waiting: Mutex::default(),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn output(&self) -> MutexGuard<'_, Option<(u32, Arc<File>)>> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends them all, and lets go of the container's files.
    pub fn end(&self) -> Answer<()> {
        *self.output() = None;
        self.cgroup.kill_all()
    }

    /// Runs `process` to its end. It is killed if `host` closes.
    pub fn run(&self, process: Process, host: &UnixStream) {
        let first = self.first.get().copied();
        let failed =
            |error| Started::Failed(Reason::new(format!("cannot start a process: {error}")));
        let (mut child, link) = match self.start_entering() {
            Ok(spawned) => spawned,
            Err(error) => return drop(send(host, &failed(error))),
        };
        let refusal = match await_program(&link, &(process, self.container.clone(), first)) {
            Ok(Ok(ends)) => self.supervise(&mut child, ends, host).err().map(failed),
            Ok(Err(refusal)) => Some(refusal),
            Err(error) => Some(failed(error)),
        };
        let _ = child.kill();
        let _ = child.wait();
        if let Some(refusal) = refusal {
            let _ = send(host, &refusal);
        }
    }

    fn start_entering(&self) -> io::Result<(Child, UnixStream)> {
        let beside = match self.first.get() {
            None if self.container.shares_pids => Some(pods_first_process()?),
            first => first.copied(),
        };
        spawn(enter::ARGUMENT, beside)
    }

    fn supervise(
        &self,
        child: &mut Child,
        mut ends: Vec<OwnedFd>,
        host: &UnixStream,
    ) -> io::Result<()> {
        let (number, pid) = (child.id(), Pid::from_child(child));
        let process = Arc::new(pidfd_open(pid, PidfdFlags::empty())?);
        if self.first.set(pid.as_raw_pid()).is_ok() && self.container.output.is_some() {
            let file = ends.pop().ok_or(io::ErrorKind::NotFound)?;
            *self.output() = Some((number, Arc::new(file.into())));
        }
        let terminal = match &ends[..] {
            [master] => Some(master.try_clone()?),
            _ => None,
        };
        ends.extend(terminal.as_ref().map(OwnedFd::try_clone).transpose()?);
        let ends = (0..).zip(ends);
        let ends = ends.map(|(stream, end)| ((number, stream), (end, Arc::clone(&process))));
        self.waiting().extend(ends);

        let result = thread::scope(|scope| {
            let obeying = || obey(host, &process, terminal.as_ref(), &self.cgroup);
            thread::Builder::new().spawn_scoped(scope, obeying)?;
            let ended = send(host, &Started::Running(number)).and_then(|()| child.wait());
            let told = ended.and_then(|status| {
                // A shell passes on the fate of its child.
                let is_killed =
                    status.signal() == Some(libc::SIGKILL) || status.code() == Some(137);
                let status = status.code().or(status.signal().map(|signal| 128 + signal));
                let status = status.and_then(|status| status.try_into().ok());
                let exited = Exited {
                    status: status.unwrap_or(u8::MAX),
                    is_out_of_memory: is_killed && self.cgroup.has_run_out_of_memory(),
                };
                send(host, &exited)
            });
            told.inspect_err(|_| _ = host.shutdown(Shutdown::Both))
        });
        self.waiting().retain(|&(owner, _), _| owner != number);
        result
    }

    pub fn attach(&self, number: u32, stream: u8, host: UnixStream) {
        let Some((end, process)) = self.waiting().remove(&(number, stream)) else {
            return;
        };
        // Either side may close at any time. The other then sees the end of its stream.
        let output = self
            .output()
            .clone()
            .filter(|(owner, _)| *owner == number && stream != 0);
        let _ = match output {
            _ if stream == 0 => streams::copy_input(host, end.into()),
            Some((_, file)) => streams::copy_output(end.into(), &process, &*file),
            None => streams::copy_output(end.into(), &process, host),
        };
    }

    /// It takes the calling thread into the container, for good.
    pub fn look(&self, path: &str) -> Result<Seen, i32> {
        let first = self.first.get().ok_or(libc::ESRCH)?;
        let seen = errands::enter(&self.container, Some(*first)).and_then(|()| look::at(path));
        seen.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))
    }

    pub fn run_errand(&self, errand: &Errand, host: &UnixStream) {
        errands::run(errand, &self.container, self.first.get().copied(), host);
    }
}

/// The pid of the process that holds the pod's namespace, and takes its orphans.
fn pods_first_process() -> io::Result<i32> {
    static PID: Mutex<Option<i32>> = Mutex::new(None);
    let mut pid = PID.lock().unwrap_or_else(PoisonError::into_inner);
    let start = || spawn(PAUSE, None).map(|(child, _)| Pid::from_child(&child).as_raw_pid());
    let known = pid.map_or_else(start, Ok)?;
    Ok(*pid.insert(known))
}

/// Starts this program again, in the pid namespace of `first` or in a new one.
fn spawn(argument: &'static str, first: Option<i32>) -> io::Result<(Child, UnixStream)> {
    // A thread whose children go to another pid namespace can start no more threads.
    let on_its_own_thread = move || {
        match first {
            Some(first) => {
                let namespace = File::open(format!("/proc/{first}/ns/pid"))?;
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            None => sys::unshare(libc::CLONE_NEWPID)?,
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/init");
        command.arg(argument).stdin(OwnedFd::from(theirs));
        Ok((command.spawn()?, ours))
    };
    let thread = thread::Builder::new().spawn(on_its_own_thread)?;
    thread.join().unwrap_or(Err(io::ErrorKind::Other.into()))
}

/// The far ends of the program's streams once it runs, or why it does not.
fn await_program(link: &UnixStream, task: &Task) -> io::Result<Result<Vec<OwnedFd>, Started>> {
    send(link, task)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let (mut attached, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let flags = RecvFlags::CMSG_CLOEXEC;
    if recvmsg(
        link,
        &mut [IoSliceMut::new(&mut byte)],
        &mut attached,
        flags,
    )?
    .bytes
        == 0
    {
        return Err(io::Error::other(
            "it was killed, perhaps for want of memory",
        ));
    }
    let ends = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(ends)) => ends.collect(),
        _ => Vec::new(),
    };
    Ok(receive(link).map_or(Ok(ends), Err))
}

fn obey(host: &UnixStream, process: &OwnedFd, terminal: Option<&OwnedFd>, cgroup: &Cgroup) {
    while let Ok(control) = receive(host) {
        match control {
            Control::Signal(number) => sys::signal(process, number),
            Control::SignalAll(number) => cgroup.signal_all(number),
            Control::Resize(size) => terminal.iter().for_each(|it| streams::resize(it, size)),
        }
    }
    sys::signal(process, libc::SIGKILL);
}
