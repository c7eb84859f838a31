//! The process that emulates the lab: QEMU or Bochs.

use std::io::{self, PipeReader, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::{Error, Lab, bochs_ram, monitor};
use images::At;
use images::tool;

pub(crate) const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 oops=panic init_on_free=0 mitigations=off";

/// An emulator that has just been started.
pub(crate) struct Started {
    pub(crate) emulator: Emulator,
    /// The control line, stdin, stdout and stderr, unless it has ended already.
    pub(crate) ports: Option<[UnixStream; 4]>,
    /// The console of the lab's kernel, and the emulator's own messages.
    pub(crate) console: Box<dyn Read + Send>,
}

/// It is killed when dropped. The job's writes have been synced, and a dump wants RAM as it is.
pub(crate) struct Emulator {
    child: Child,
    /// Its RAM, unless that is a file already.
    pub(crate) ram: Option<bochs_ram::Ram>,
}

impl Emulator {
    /// Runs `command` in `folder`, and returns a pipe with all that it prints.
    pub(crate) fn spawn(
        mut command: Command,
        input: Stdio,
        folder: &Path,
    ) -> Result<(Self, PipeReader), images::Error> {
        let (console, output) = io::pipe().at(folder)?;
        command.current_dir(folder).stdin(input);
        command
            .stdout(output.try_clone().at(folder)?)
            .stderr(output);
        tool::end_with_this_thread(&mut command);
        let child = command.spawn().map_err(|e| tool::failed(&command, e))?;
        Ok((Self { child, ram: None }, console))
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub(crate) fn take_input(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("it was given a pipe")
    }

    /// Stops the lab, brings the `image` of its RAM up to date, and runs `work`, unless it has ended.
    pub(crate) fn standing_still(
        &self,
        lab: &Lab,
        image: &Path,
        work: impl FnOnce(),
    ) -> Result<(), Error> {
        // The monitor must go on answering, so there only the CPUs stop.
        if let Some(socket) = &lab.monitor {
            if monitor::ask(socket, "stop").is_ok() {
                work();
                let _ = monitor::ask(socket, "cont");
            }
            return Ok(());
        }
        let pid = Pid::from_raw(self.id().cast_signed());
        let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        let stopped = kill(pid, Signal::SIGSTOP).and_then(|()| waitid(Id::Pid(pid), flags));
        if stopped.is_ok() {
            (self.ram.iter()).try_for_each(|ram| ram.copy_to(image).at(image))?;
            work();
        }
        let _ = kill(pid, Signal::SIGCONT);
        Ok(())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
