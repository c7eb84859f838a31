//! `cryptvmm run`

mod restore;
mod signals;
mod terminal;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use control::Signals;
use control::host::{Keyring, KeyringError, Kind};
use vmm::settings::Settings;
use vmm::snapshot::Backup;
use vmm::{DiskConfig, Exit, Host, Publish, ShareConfig, Vm, VmConfig, VsockConfig};

use crate::identity::{self, IdentityFile};
use crate::settings::{GuestSize, name_of};
use crate::{Usage, forbid_core_dumps};
pub use signals::obey;

/// How long a VM that did not end by itself waits for a reader of its last output.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("has_scratch").args(["scratch", "restore"]).multiple(true),
    after_help = "On a terminal, Ctrl-A x ends the VM, and Ctrl-A Ctrl-A types a Ctrl-A.\nSIGUSR1 locks the VM, and SIGUSR2 wipes it."
)]
pub struct Args {
    /// The kernel: a bzImage, or an ELF vmlinux with or without PVH
    #[arg(long, value_name = "FILE", required_unless_present = "restore")]
    kernel: Option<PathBuf>,
    /// Go on from this snapshot, or from the folder of a backup. --disk, --tap, --publish and --vsock replace those that it had
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kernel", "initrd", "cmdline", "scratch", "shares", "entropy", "balloon", "memory", "cpus"])]
    restore: Option<PathBuf>,
    /// The initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Kernel arguments. They follow ours: console=ttyS0 reboot=k panic=-1 reboot=panic_warm, and root= with a disk
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// A raw image, an encrypted disk or a block device; repeat for more. With ,plain the guest gets a LUKS file as it is.
    /// With ,public you declare that a disk holds no secret, and what the guest reads from it stays outside Clear
    #[arg(
        long = "disk",
        value_name = "FILE[,ro][,plain][,public][,sector=N][,header=FILE]"
    )]
    disks: Vec<PathBuf>,
    /// Add a disk of this size, under a random key that dies with the VM; repeat for more
    #[arg(long, value_name = "SIZE", value_parser = vmm::parse_size)]
    scratch: Vec<usize>,
    /// Where scratch disks are kept [default: /var/tmp]
    #[arg(long, value_name = "DIR", requires = "has_scratch")]
    scratch_folder: Option<PathBuf>,
    /// Let the guest mount a folder of the host with virtiofs; repeat for more. What it writes there is plaintext
    /// [default tag: share0, share1 and so on]
    #[arg(long = "share", value_name = "DIR[,ro][,tag=NAME]")]
    shares: Vec<PathBuf>,
    /// The age identity file or private SSH key that opens encrypted disks and snapshots; - is stdin [default: the host's keyring]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read its passphrase from this file, and do not ask on the terminal. With no --identity, it is --disk-passphrase-file
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// A tap for a network interface; repeat for more
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Forward a TCP port to the guest through passt, with no tap and no root; repeat for more [default address: 127.0.0.1]
    #[arg(long, short, value_name = "[ADDRESS:]HOST_PORT:GUEST_PORT")]
    publish: Vec<Publish>,
    /// Add a vsock device on this Unix socket [default CID: 3]
    #[arg(long, value_name = "PATH[,cid=N]")]
    vsock: Option<VsockConfig>,
    /// Add an entropy device
    #[arg(long)]
    entropy: bool,
    /// Add a balloon, so that memory which the guest frees is destroyed
    #[arg(long)]
    balloon: bool,
    /// On a locked host, wait for `cryptvmm unlock` before the start
    #[arg(long)]
    wait_for_unlock: bool,
    /// What `cryptvmm status` calls it [default: as its socket, its first disk or its kernel]
    #[arg(long)]
    name: Option<String>,
    /// Serve the REST API on this Unix socket too
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    size: GuestSize,
    #[command(flatten)]
    settings: Settings,
}

/// All but the settings.
fn machine(args: Args) -> VmConfig {
    let mut config = VmConfig::new(args.kernel.unwrap_or_default());
    config.initrd = args.initrd;
    config.cmdline = args.cmdline.unwrap_or_default();
    config.disks = args
        .disks
        .iter()
        .map(|text| DiskConfig::from_argument(text))
        .collect();
    for (index, bytes) in args.scratch.into_iter().enumerate() {
        let mut disk = DiskConfig::scratch(bytes as u64);
        disk.id = format!("scratch{index}");
        config.disks.push(disk);
    }
    config.shares = Vec::from_iter(
        args.shares
            .iter()
            .map(|text| ShareConfig::from_argument(text)),
    );
    config.scratch_folder = args.scratch_folder;
    identity::give_to_disks(&mut config.disk_keys, args.identity, args.passphrase_file);
    config.disk_keys_must_open = true;
    config.taps = args.taps;
    config.publish = args.publish;
    config.vsock = args.vsock;
    config.entropy = args.entropy.then(Default::default);
    config.balloon = args.balloon.then(Default::default);
    (config.balloon.iter_mut()).for_each(|balloon| balloon.stats_polling_interval_s = 5);
    config.api_sock = args.api_sock;
    (config.memory, config.cpus) = (args.size.memory, args.size.cpus);
    config
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (settings, snapshot) = (args.settings.clone(), args.restore.clone());
    if let Some(path) = args.identity.clone() {
        IdentityFile::new(path, args.passphrase_file.clone())?;
    }
    let (name, waits) = (args.name.clone(), args.wait_for_unlock);
    let mut config = machine(args);
    settings.apply_to(&mut config)?;
    let disk = config
        .disks
        .iter()
        .find(|it| !it.path.as_os_str().is_empty());
    let files = [
        config.api_sock.as_ref(),
        snapshot.as_ref(),
        disk.map(|it| &it.path),
        Some(&config.kernel),
    ];
    let name = name_of(name.as_deref(), files.map(|it| it?.file_stem()));
    if waits {
        wait_for_unlock();
    }
    forbid_core_dumps()?;
    let signals = Signals::block().context("cannot block signals")?;
    let vm = match &snapshot {
        None => Vm::new(&config, host(&name, || {})?).map_err(explain)?,
        Some(path) => {
            let saved;
            (config, saved) = restore::open(path, config)?;
            settings.apply_to(&mut config)?;
            let vm = Vm::restore(&config, host(&name, || {})?, saved).map_err(explain)?;
            Backup::at(path).map_or(Ok(()), |it| it.use_up(&config))?;
            let name = path.display();
            tracing::info!("the VM is restored. Its pages are read from {name} as they are used.");
            vm
        }
    };
    if snapshot.is_none() && config.initrd.is_none() && config.disks.is_empty() {
        tracing::info!(
            "no --initrd or --disk, so the kernel must bring its own root file system. \
             `cryptvmm image` builds a guest that has one."
        );
    }

    let (controller, console) = (vm.controller(), vm.console());
    obey(signals, move || Some(controller.clone()), || {})?;
    let status = run_to_the_end(vm)?;
    ensure!(
        !console.has_lost_output(),
        "some of the guest's output was lost"
    );
    Ok(status)
}

fn wait_for_unlock() {
    let is_locked = || matches!(Keyring::check_unlocked(), Err(KeyringError::Locked));
    if is_locked() {
        tracing::info!("this host is locked. The VM starts after `cryptvmm unlock`.");
    }
    while is_locked() {
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// This process as a VM's host. After a fatal error, `clean_up` is the last thing that runs.
pub fn host(name: &str, clean_up: impl Fn() + Send + Sync + 'static) -> io::Result<Host> {
    Ok(Host {
        // Unbuffered, and with no lock for the exit to wait on.
        console: Box::new(File::from(io::stdout().as_fd().try_clone_to_owned()?)),
        on_fatal: Box::new(move |fatal| {
            terminal::restore();
            tracing::error!("{fatal}. The VM was stopped, and its keys and Clear were wiped.");
            clean_up();
        }),
        listed_as: Some((Kind::Vm, name.into())),
        ..Host::default()
    })
}

pub fn run_to_the_end(vm: Vm) -> Result<ExitCode> {
    let (console, is_encrypted) = (vm.console(), vm.encrypted_memory().is_some());
    let terminal = terminal::attach(vm.console(), vm.stopper())?;
    let outcome = vm.run();
    signals::VM_HAS_ENDED.store(true, SeqCst);
    drop(terminal);

    if let Ok(Exit::PowerOff | Exit::Reboot) = outcome {
        console.drain(Duration::MAX);
        return Ok(ExitCode::SUCCESS);
    }
    // A crash's last words are its cause.
    console.drain(match outcome {
        Ok(Exit::Panic) => Duration::MAX,
        _ => LAST_OUTPUT,
    });
    let wiped = if is_encrypted {
        ", and its keys and Clear were wiped"
    } else {
        ""
    };
    tracing::info!("{}{wiped}", outcome?);
    Ok(ExitCode::FAILURE)
}

pub fn explain(error: vmm::Error) -> anyhow::Error {
    match (doctor::quick_fix(&error), error) {
        (_, vmm::Error::Config(error)) => Usage(error.to_string()).into(),
        (Some(fix), error) => {
            let error = error.to_string();
            anyhow!(crate::messages::WithFix { error, fix })
        }
        (None, error) => error.into(),
    }
}
