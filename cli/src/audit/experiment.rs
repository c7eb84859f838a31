//! The part of an audit that runs inside the lab: takes VMs through each state, and asks for an
//! image of RAM in each. It never learns the pattern.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use control::{Client, Identity};
use lab::{PatternGuest, request_image};
use memory_backend::PAGE_SIZE;

use crate::settings::{KeyRoot, Settings};

pub const KERNEL: &str = "kernel";
pub const DISK: &str = "disk";
const SOCKET: &str = "/run/audit.sock";

pub const RUNNING: &str = "running";
pub const SHRUNK: &str = "just after a shrink";
pub const LOCKED: &str = "locked";
pub const UNLOCKED: &str = "unlocked";
pub const WIPED: &str = "wiped";
pub const POWERED_OFF: &str = "powered off";
pub const ROOT_CONTROL: &str = "control, root in memory";
pub const CONTROL: &str = "control, unencrypted";

/// Images of the running VM, each at whatever instant the lab happens to stop.
const SAMPLES: usize = 3;
/// How many times larger Clear is before the shrink.
pub const GROWTH: usize = 4;

pub fn run(settings: &Settings, clear_pages: usize) -> Result<()> {
    let (identity, recipient) = Identity::generate();
    let mut flags = settings.flags();
    flags.extend(["--lock-to".into(), recipient.into()]);
    let api = Client::new(SOCKET);

    let mut vm = Vm::filled(&flags)?;
    for _ in 0..SAMPLES {
        vm.work(4)?;
        request_image(RUNNING)?;
    }
    let larger = clear_pages.saturating_mul(GROWTH);
    api.resize(larger)?;
    vm.work(larger.min(settings.size.memory / PAGE_SIZE) / PatternGuest::PAGES_PER_ROUND + 1)?;
    api.resize(clear_pages)?;
    request_image(SHRUNK)?;

    api.lock()?;
    request_image(LOCKED)?;
    api.unlock(&identity.unwrap(&api.wrapped_key()?)?)?;
    vm.work(4)?;
    request_image(UNLOCKED)?;
    api.wipe()?;
    vm.0.wait()?;
    request_image(WIPED)?;

    Vm::filled(&flags)?.power_off()?;
    request_image(POWERED_OFF)?;

    if settings.clear.key_root != Some(KeyRoot::Memory) {
        let mut control = settings.clone();
        control.clear.key_root = Some(KeyRoot::Memory);
        let vm = Vm::filled(&control.flags())?;
        request_image(ROOT_CONTROL)?;
        vm.power_off()?;
    }

    // Last, since it leaves the pattern all over the lab.
    let memory = format!("--memory={}", settings.size.memory >> 20);
    let vm = Vm::filled(&[memory.into(), "--encryption=off".into()])?;
    request_image(CONTROL)?;
    vm.power_off()
}

struct Vm(Child);

impl Vm {
    /// Returns once the guest has filled its RAM.
    fn filled(flags: &[std::ffi::OsString]) -> Result<Self> {
        let mut run = Command::new(std::env::current_exe()?);
        run.args(["run", "--kernel", KERNEL, "--disk", DISK]);
        run.args(["--api-sock", SOCKET]).args(flags);
        let mut vm = Self(run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        vm.next_output()?;
        Ok(vm)
    }

    /// Waits until the guest has done `rounds` more rounds of paging and disk I/O.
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
        let console = self.0.stdout.as_mut().context("the VM has no output")?;
        match console.read(&mut output)? {
            0 => bail!("the VM ended early, with {}", self.0.wait()?),
            _ if output.contains(&b'!') => bail!("the guest found its RAM or its disk changed"),
            rounds => Ok(rounds),
        }
    }

    fn power_off(mut self) -> Result<()> {
        (self.0.stdin.as_mut().context("the VM has no input")?).write_all(b"p")?;
        let status = self.0.wait()?;
        ensure!(status.success(), "the VM ended with {status}");
        Ok(())
    }
}
