//! One process in the guest, with this process's streams and signals.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use container_protocol::{Control, Exited, Process, Request, Started, receive, send};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use zeroize::Zeroize;

use super::terminal;
use crate::agent::Agent;
use crate::error::{During, Error, Result, printable};

pub(crate) enum Session {
    Running {
        control: Arc<Mutex<UnixStream>>,
        answers: UnixStream,
        outputs: Vec<JoinHandle<()>>,
    },
    /// The program could not be run, and the user has been told.
    Over(u8),
}

impl Session {
    pub(crate) fn start(agent: &Agent, process: &Process) -> Result<Self> {
        let mut process = process.clone();
        process.terminal = process
            .terminal
            .map(|asked| terminal::size().unwrap_or(asked));
        let streams = if process.terminal.is_some() { 2 } else { 3 };
        let answers = agent
            .ask(&Request::Run(process))
            .during("reach the agent")?;
        let number = match receive(&answers).during("hear from the agent")? {
            Started::Running(number) => number,
            Started::Failed(reason) => return Err(Error::Failed(printable(&reason))),
            Started::NotExecuted(status, reason) => {
                tracing::error!("{}", printable(&reason));
                return Ok(Self::Over(status));
            }
        };
        let attach = |stream: u8| {
            let guest = agent.ask(&Request::Attach(number, stream))?;
            thread::Builder::new().spawn(move || {
                // Whichever side closes, the other sees the end of its stream.
                let _ = match stream {
                    0 => copy(stdin(), guest.as_fd()),
                    1 => copy(guest.as_fd(), stdout()),
                    _ => copy(guest.as_fd(), stderr()),
                };
                let _ = guest.shutdown(Shutdown::Write);
            })
        };
        let threads: io::Result<Vec<_>> = (0..streams).map(attach).collect();
        let outputs = threads.during("attach the streams")?.split_off(1);
        let control = Arc::new(Mutex::new(answers.try_clone().during("copy a socket")?));
        Ok(Self::Running {
            control,
            answers,
            outputs,
        })
    }

    /// A way to signal or resize the process, from any thread.
    pub(crate) fn controller(&self) -> impl Fn(Control) + Send + use<> {
        let control = match self {
            Self::Running { control, .. } => Some(Arc::clone(control)),
            Self::Over(_) => None,
        };
        // It fails only once the process has ended.
        move |message| {
            control
                .iter()
                .for_each(|to| _ = send(&*to.lock(), &message))
        }
    }

    /// How it has ended, once all output has been passed on. Nothing if the VM has ended first.
    pub(crate) fn wait(self) -> Option<Exited> {
        match self {
            Self::Over(status) => Some(exited_with(status)),
            Self::Running {
                answers, outputs, ..
            } => {
                let exited = receive(&answers).ok();
                outputs.into_iter().for_each(|thread| _ = thread.join());
                exited
            }
        }
    }
}

pub(super) fn exited_with(status: u8) -> Exited {
    Exited {
        status,
        is_out_of_memory: false,
    }
}

/// Has a thread pass on what each signal to this process means. All signals are blocked.
pub(crate) fn watch_signals(
    has_terminal: bool,
    pass_on: impl Fn(Control) + Send + 'static,
) -> Result<()> {
    let signals = SignalFd::new(&SigSet::all()).during("watch for signals")?;
    let watch = move || {
        while let Ok(Some(signal)) = signals.read_signal() {
            match signal.ssi_signo.cast_signed() {
                libc::SIGCHLD | libc::SIGPIPE => {}
                libc::SIGWINCH if has_terminal => terminal::size()
                    .into_iter()
                    .map(Control::Resize)
                    .for_each(&pass_on),
                number => pass_on(Control::Signal(number)),
            }
        }
    };
    thread::Builder::new()
        .spawn(watch)
        .map(drop)
        .during("start a thread")
}

/// Copies to the end of `from`. Nothing that has passed stays in this process.
fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut buffer = [0; 32 << 10];
    loop {
        let len = when_ready(from, PollFlags::IN, || rustix::io::read(from, &mut buffer))?;
        let (mut written, mut result) = (0, Ok(()));
        while written < len && result.is_ok() {
            let write = || rustix::io::write(to, &buffer[written..len]);
            result = when_ready(to, PollFlags::OUT, write).map(|len| written += len);
        }
        buffer[..len].zeroize();
        if len == 0 || result.is_err() {
            return result;
        }
    }
}

/// An engine may have made the streams non-blocking.
fn when_ready(
    fd: BorrowedFd<'_>,
    event: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, event)], None),
            Err(Errno::INTR) => {}
            result => return result,
        }
    }
}
