//! `cryptvmm run`

mod signals;
mod terminal;

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use vmm::{DiskConfig, Exit, Host, Vm, VmConfig};

use crate::settings::{Settings, duration};
use crate::{Usage, doctor, forbid_core_dumps};
use signals::Signals;

/// How long a VM that did not end by itself waits for a reader of its last output.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "On a terminal, Ctrl-A x ends the VM, and Ctrl-A Ctrl-A types a Ctrl-A.\nSIGUSR1 locks the VM, and SIGUSR2 wipes it."
)]
pub struct Args {
    /// The kernel: a bzImage, or an ELF vmlinux with or without PVH
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// The initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Kernel arguments. They follow ours: console=ttyS0 reboot=k panic=-1, and root= with a disk
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// A raw image or block device; repeat for more
    #[arg(long = "disk", value_name = "FILE[,ro]")]
    disks: Vec<PathBuf>,
    /// A tap for a network interface; repeat for more
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// With "off", the same machine runs on plain memory
    #[arg(long, value_enum, default_value = "on")]
    encryption: Switch,
    /// Serve the REST API on this Unix socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    /// A larger Clear to boot with, until --boot-clear-for has passed or the first resize
    #[arg(long, value_name = "N", value_parser = vmm::parse_pages)]
    boot_clear_pages: Option<usize>,
    /// How long that lasts [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "boot_clear_pages")]
    boot_clear_for: Option<Duration>,
    /// Record the number of each page that faults, for the replay tool
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Do not filter the system calls of the vCPU, device and pager threads
    #[arg(long)]
    no_seccomp: bool,
    /// Do not put those threads under Landlock
    #[arg(long)]
    no_landlock: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

fn config(args: Args) -> Result<VmConfig, Usage> {
    let mut config = VmConfig::new(args.kernel);
    config.initrd = args.initrd;
    config.cmdline = args.cmdline.unwrap_or_default();
    config.disks = args.disks.iter().map(|text| disk(text)).collect();
    config.taps = args.taps;
    config.encryption = args.encryption == Switch::On;
    config.boot_clear_pages = args.boot_clear_pages;
    config.boot_clear_for = args.boot_clear_for.unwrap_or(config.boot_clear_for);
    config.trace = args.trace;
    config.api_sock = args.api_sock;
    (config.seccomp, config.landlock) = (!args.no_seccomp, !args.no_landlock);
    args.settings.apply_to(&mut config).map(|()| config)
}

/// Reads `FILE[,ro]`. Any other comma belongs to the name.
fn disk(text: &Path) -> DiskConfig {
    match text.as_os_str().as_bytes().strip_suffix(b",ro") {
        Some(path) => DiskConfig::new(OsStr::from_bytes(path), true),
        None => DiskConfig::new(text, false),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let config = config(args)?;
    forbid_core_dumps()?;
    let signals = Signals::block().context("cannot block signals")?;

    let mut host = Host::default();
    // Unbuffered, and with no lock for the exit to wait on.
    host.console = Box::new(File::from(std::io::stdout().as_fd().try_clone_to_owned()?));
    host.on_fatal = Box::new(|fatal| {
        terminal::restore();
        tracing::error!("{fatal}. The VM was stopped, and its keys and Clear were wiped.");
    });
    let vm = Vm::new(&config, host).map_err(explain)?;
    if config.initrd.is_none() && config.disks.is_empty() {
        tracing::info!(
            "no --initrd or --disk, so the kernel must bring its own root file system. \
             `cryptvmm image` builds a guest that has one."
        );
    }

    let console = vm.console();
    let watcher = signals.act_on_arrival(vm.controller())?;
    let terminal = terminal::attach(vm.console(), vm.stopper())?;
    let outcome = vm.run();
    watcher.vm_has_ended();
    drop(terminal);

    if let Ok(Exit::PowerOff | Exit::Reboot) = outcome {
        console.drain(Duration::MAX);
        return Ok(ExitCode::SUCCESS);
    }
    console.drain(LAST_OUTPUT);
    let wiped = if config.encryption {
        ", and its keys and Clear were wiped"
    } else {
        ""
    };
    tracing::info!("{}{wiped}", outcome?);
    Ok(ExitCode::FAILURE)
}

fn explain(error: vmm::Error) -> anyhow::Error {
    match (doctor::quick_fix(&error), error) {
        (_, vmm::Error::Config(error)) => Usage(error.to_string()).into(),
        (Some(fix), error) => anyhow!("{error}\n{fix}"),
        (None, error) => error.into(),
    }
}
