//! The bundle's hooks that run on the host.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use oci_spec::runtime::Hook;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::error::{During, Result, printable};
use crate::store::State;

/// Runs `hooks` in order, up to the first that fails.
pub(crate) fn run(hooks: &Option<Vec<Hook>>, state: &State) -> Result<()> {
    hooks.iter().flatten().try_for_each(|hook| {
        run_one(hook, state).during(format_args!("run the hook {}", hook.path().display()))
    })
}

/// Runs all of `hooks`, and only warns of those that fail.
pub(crate) fn run_all(hooks: &Option<Vec<Hook>>, state: &State) {
    for hook in hooks.iter().flatten() {
        if let Err(error) = run_one(hook, state) {
            tracing::warn!("the hook {} failed: {error}", hook.path().display());
        }
    }
}

fn run_one(hook: &Hook, state: &State) -> io::Result<()> {
    let in_memory = || memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from);
    let (mut input, mut output) = (in_memory()?, in_memory()?);
    input.write_all(&serde_json::to_vec(state)?)?;
    input.rewind()?;

    let mut command = Command::new(hook.path());
    if let Some([name, rest @ ..]) = hook.args().as_deref() {
        command.arg0(name).args(rest);
    }
    if let Some(env) = hook.env() {
        command
            .env_clear()
            .envs(env.iter().filter_map(|pair| pair.split_once('=')));
    }
    command
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    let mut child = command.spawn()?;
    let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let seconds = hook.timeout().filter(|&seconds| seconds > 0);
    let limit = seconds.map(|tv_sec| Timespec { tv_sec, tv_nsec: 0 });
    if poll(&mut [PollFd::new(&process, PollFlags::IN)], limit.as_ref())? == 0 {
        child.kill().and_then(|()| child.wait())?;
        return Err(io::Error::other("it was still running at its timeout"));
    }
    let (status, mut said) = (child.wait()?, Vec::new());
    if status.success() {
        return Ok(());
    }
    output.rewind()?;
    output.take(1000).read_to_end(&mut said)?;
    let said = printable(String::from_utf8_lossy(&said).trim());
    Err(io::Error::other(format!("{status}: {said}")))
}
