//! The part of an audit that runs inside the lab: takes VMs or programs through each state, and
//! asks for an image of RAM in each. It never learns the pattern.

use std::env::current_exe;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use control::Client;
use images::PatternGuest;
use lab::{Cgroup, compact_memory, request_image};
use memory_backend::{KeyRoot, PAGE_SIZE, WipedBy};
use tempfile::TempDir;

use super::host;
use crate::settings::Settings;

pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
/// The disk of the VM that is powered off.
pub const SECOND_DISK: &str = "disk";
pub const ENCRYPTED_DISK: &str = "disk.luks";
const SOCKET: &str = "api";
const GUEST: [&str; 6] = ["run", "--kernel", KERNEL, "--initrd", INITRD, "--disk"];
const PROGRAM: [&str; 2] = ["audit", "--as-the-program"];

pub const RUNNING: &str = "running";
pub const SHRUNK: &str = "just after a shrink";
pub const LOCKED: &str = "locked";
pub const UNLOCKED: &str = "unlocked";
pub const WIPED: &str = "wiped";
pub const POWERED_OFF: &str = "powered off";
pub const COMPACTED: &str = "compacted";
pub const KILLED: &str = "killed";
/// In place of those two, if the subject's status says that the kernel may copy its frames.
pub const MOVABLE: [&str; 2] = ["compacted, frames movable", "killed, frames movable"];
pub const ROOT_CONTROL: &str = "control, root in memory";
pub const CONTROL: &str = "control, unencrypted";

/// Images of the running subject, each at whatever instant the lab happens to stop.
const SAMPLES: usize = 3;
/// How many times larger Clear is before the shrink.
pub const GROWTH: usize = 4;

/// What holds the pattern.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Vm,
    Program,
}

impl Subject {
    /// The flags with which `run` or `exec` has these settings.
    pub fn flags(self, settings: &Settings) -> Vec<OsString> {
        match self {
            Self::Vm => settings.flags(),
            Self::Program => settings.clear.flags(),
        }
    }
}

pub fn run(subject: Subject, settings: &Settings, clear_pages: usize) -> Result<()> {
    let root = settings.clear.key_root.clone().unwrap_or(KeyRoot::Cpu);
    host::set_up()?;
    host::unlock(&root)?;

    let mut filled = Filled::encrypted(subject, settings, ENCRYPTED_DISK)?;
    let api = Client::new(filled.socket());
    for _ in 0..SAMPLES {
        filled.work(4)?;
        request_image(RUNNING)?;
    }
    let larger = clear_pages.saturating_mul(GROWTH);
    api.resize(larger)?;
    filled
        .work(larger.min(settings.size.memory / PAGE_SIZE) / PatternGuest::PAGES_PER_ROUND + 1)?;
    api.resize(clear_pages)?;
    request_image(SHRUNK)?;

    host::lock()?;
    request_image(LOCKED)?;
    host::unlock(&root)?;
    filled.work(4)?;
    request_image(UNLOCKED)?;
    host::wipe()?;
    filled.child.wait()?;
    request_image(WIPED)?;

    host::unlock(&root)?;
    Filled::encrypted(subject, settings, SECOND_DISK)?.power_off()?;
    request_image(POWERED_OFF)?;

    let mut control = settings.clone();
    if control.clear.key_root.replace(KeyRoot::Memory) != Some(KeyRoot::Memory) {
        // The keyring takes its root when it is unlocked.
        host::lock().and_then(|()| host::unlock(&KeyRoot::Memory))?;
        let filled = Filled::encrypted(subject, &control, ENCRYPTED_DISK)?;
        request_image(ROOT_CONTROL)?;
        filled.power_off()?;
        host::lock().and_then(|()| host::unlock(&root))?;
    }

    compact_and_kill(subject, settings)?;

    // Last, since it leaves the pattern all over the lab.
    host::unlock(&root)?;
    let filled = Filled::unencrypted(subject, settings)?;
    request_image(CONTROL)?;
    filled.power_off()
}

fn compact_and_kill(subject: Subject, settings: &Settings) -> Result<()> {
    let cgroup = Cgroup::named("audit")?;
    let mut filled = cgroup.around(|| Filled::encrypted(subject, settings, ENCRYPTED_DISK))??;
    compact_memory()?;
    filled.work(4)?;
    let custody = Client::new(filled.socket()).status()?.custody;
    let [compacted, killed] = match custody.held_in_place {
        true => [COMPACTED, KILLED],
        false => MOVABLE,
    };
    request_image(compacted)?;
    match custody.wiped_by {
        WipedBy::Module => cgroup.kill()?,
        _ => filled.child.kill()?,
    }
    filled.child.wait()?;
    cgroup.wait_until_empty()?;
    if custody.wiped_by == WipedBy::Module {
        // The keyring uses the module too.
        host::lock().or_else(|_| host::lock())?;
        lab::wait_for_the_key_module()?;
    }
    Ok(request_image(killed)?)
}

/// A subject that has filled its memory, and goes on working.
struct Filled {
    child: Child,
    /// A program's server may outlive it for a moment, so each has a socket of its own.
    folder: TempDir,
}

impl Filled {
    fn encrypted(subject: Subject, settings: &Settings, disk: &str) -> Result<Self> {
        let (folder, binary) = (tempfile::tempdir_in("/run")?, current_exe()?);
        let mut command = Command::new(&binary);
        match subject {
            Subject::Vm => command.args(GUEST).arg(disk),
            Subject::Program => command.arg("exec"),
        };
        command.arg("--api-sock").arg(folder.path().join(SOCKET));
        command.args(subject.flags(settings));
        if subject == Subject::Program {
            command.arg("--").arg(binary).args(PROGRAM);
        }
        Self::start(&mut command, folder)
    }

    fn unencrypted(subject: Subject, settings: &Settings) -> Result<Self> {
        let mut command = Command::new(current_exe()?);
        let memory = format!("--memory={}", settings.size.memory >> 20);
        match subject {
            Subject::Vm => command
                .args(GUEST)
                .args([ENCRYPTED_DISK, &memory, "--encryption=off"]),
            Subject::Program => command.args(PROGRAM),
        };
        Self::start(&mut command, tempfile::tempdir_in("/run")?)
    }

    fn start(command: &mut Command, folder: TempDir) -> Result<Self> {
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut filled = Self { child, folder };
        filled.next_output().map(|_| filled)
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join(SOCKET)
    }

    /// Waits until it has done `rounds` more rounds of work.
    fn work(&mut self, rounds: usize) -> Result<()> {
        // The first read takes whatever is left from before.
        self.next_output()?;
        let mut done = 0;
        while done < rounds {
            done += self.next_output()?;
        }
        Ok(())
    }

    /// Returns the number of rounds that it tells of.
    fn next_output(&mut self) -> Result<usize> {
        let mut output = vec![0; 1 << 16];
        let console = self
            .child
            .stdout
            .as_mut()
            .context("the subject has no output")?;
        match console.read(&mut output)? {
            0 => bail!("the subject ended early, with {}", self.child.wait()?),
            _ if output.contains(&b'!') => {
                bail!("the subject found its memory or its disk changed")
            }
            rounds => Ok(rounds),
        }
    }

    fn power_off(mut self) -> Result<()> {
        (self
            .child
            .stdin
            .as_mut()
            .context("the subject has no input")?)
        .write_all(b"p")?;
        let status = self.child.wait()?;
        ensure!(status.success(), "the subject ended with {status}");
        Ok(())
    }
}
