//! The system calls that have no safe form elsewhere.
#![allow(unsafe_code)]

pub(crate) mod bpf;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, io};

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{self, ForkResult};
use rustix::process::Pid;

/// The same as [`fork`], and the child is the first process of a pid namespace of its own.
pub(crate) fn fork_apart<T>(parents: T, child: impl FnOnce() -> u8) -> io::Result<(Pid, T)> {
    let ours = fs::File::open("/proc/self/ns/pid")?;
    unshare(CloneFlags::CLONE_NEWPID)?;
    let (pid, (ours, parents)) = fork((ours, parents), child)?;
    setns(ours, CloneFlags::CLONE_NEWPID)?;
    Ok((pid, parents))
}

/// Runs `child` in a copy of this process, which drops `parents` first and ends with the status that
/// `child` returns. The caller gets the pid, and `parents` back.
pub(crate) fn fork<T>(parents: T, child: impl FnOnce() -> u8) -> io::Result<(Pid, T)> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("this process has more than one thread"));
    }
    // SAFETY: the only thread is this one, so the copy has no lock that another holds.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => {
            let pid = Pid::from_raw(child.as_raw()).ok_or(io::ErrorKind::InvalidData)?;
            Ok((pid, parents))
        }
        ForkResult::Child => {
            drop(parents);
            let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(u8::MAX);
            std::process::exit(status.into())
        }
    }
}
