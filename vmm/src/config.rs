//! The description of a VM, and the one place where it is validated.

use std::path::PathBuf;
use std::time::Duration;

use control::{Recipients, WrapError};
use memory_backend::{Policy, Protection, default_clear_pages, min_clear_pages};
use virtio_devices::net::{Tap, TapError};

use crate::layout::VIRTIO_IRQS;
use crate::sandbox::Sandbox;

/// The most vCPUs that a VM can have.
pub const MAX_CPUS: usize = 32;
const MIB: usize = 1 << 20;
const MAX_MEMORY: usize = 1 << 42;
const SHORTEST_PERIOD: Duration = Duration::from_millis(20);

/// Everything that describes a VM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VmConfig {
    /// A bzImage, or an ELF kernel with or without a PVH entry point.
    pub kernel: PathBuf,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// Follows the VMM's own arguments on the kernel's command line, untouched.
    pub cmdline: String,
    /// The guest's `/dev/vda`, `/dev/vdb` and so on.
    pub disks: Vec<DiskConfig>,
    /// The taps behind the guest's `eth0`, `eth1` and so on.
    pub taps: Vec<String>,
    /// RAM in bytes: a whole number of MiB.
    pub memory: usize,
    /// From 1 to [`MAX_CPUS`].
    pub cpus: usize,
    /// The size of Clear; by default 1024 pages, or 128 for each vCPU if that is more.
    pub clear_pages: Option<usize>,
    /// Makes Clear follow this share of the pages in use, from the floor up, until the first resize.
    /// It takes the place of `clear_pages`.
    pub clear_share: Option<f64>,
    /// A larger Clear to start with, until `boot_clear_for` has passed or the first resize.
    pub boot_clear_pages: Option<usize>,
    /// By default, a minute.
    pub boot_clear_for: Duration,
    /// False gives the same machine on plain memory.
    pub encryption: bool,
    /// Where to serve the REST API.
    pub api_sock: Option<PathBuf>,
    /// How the keys and pages are kept.
    pub protection: Protection,
    /// Which pages are kept in Clear.
    pub policy: Policy,
    /// A file for the number of each page that faults.
    pub trace: Option<PathBuf>,
    /// The age recipients who can unlock the VM. With none, it cannot be locked.
    pub lock_to: Vec<String>,
    /// Locks the VM when this long passes with no ping.
    pub lock_unless_pinged: Option<Duration>,
    /// Whether the vCPU, device and pager threads run under a seccomp filter.
    pub seccomp: bool,
    /// Whether they run under Landlock, where the kernel has it.
    pub landlock: bool,
}

/// One disk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskConfig {
    /// A raw image or a block device.
    pub path: PathBuf,
    /// Whether the guest is kept from writing.
    pub read_only: bool,
}

impl DiskConfig {
    /// The disk at `path`.
    pub fn new(path: impl Into<PathBuf>, read_only: bool) -> Self {
        let path = path.into();
        Self { path, read_only }
    }
}

/// A setting that is wrong whatever the files hold and whatever the host is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// Too few or too many vCPUs.
    #[error("--cpus {0} is out of range. Use 1 to {MAX_CPUS}.")]
    Cpus(usize),
    /// An impossible amount of RAM.
    #[error(
        "--memory of {0} bytes is out of range. Use a whole number of MiB, from 2M to 4T; \
         a bare number is MiB."
    )]
    Memory(usize),
    /// Clear is below the floor.
    #[error(
        "--clear-pages {pages} is too small for {cpus} vCPU{}: one instruction can need more \
         pages than that. Use at least {}.",
        if *cpus == 1 { "" } else { "s" },
        min_clear_pages(*cpus)
    )]
    ClearTooSmall {
        /// The size asked for.
        pages: usize,
        /// The number of vCPUs.
        cpus: usize,
    },
    /// The share is not one.
    #[error("--clear-pages takes a share above 0%, up to 100%")]
    Share,
    /// The boot would have the smaller Clear.
    #[error("--boot-clear-pages must be at least as large as Clear, which has {0} pages")]
    BootClearTooSmall(usize),
    /// More devices than interrupt lines.
    #[error("{0} disks and taps are too many. Use at most {max}.", max = VIRTIO_IRQS.len())]
    TooManyDevices(usize),
    /// A tap's name is impossible.
    #[error(transparent)]
    Tap(#[from] TapError),
    /// The kernel would cut the command line short.
    #[error("the kernel's command line cannot hold a NUL byte")]
    NulInCmdline,
    /// A recipient is not one.
    #[error("--lock-to: {0}")]
    LockTo(#[from] WrapError),
    /// One setting is of no use without another.
    #[error("{0} needs {1}")]
    Needs(&'static str, &'static str),
    /// A period would leave the guest no time to run.
    #[error("{0} is too short. Use at least {SHORTEST_PERIOD:?}.")]
    Period(&'static str),
}

impl VmConfig {
    /// The defaults for `kernel`: 256 MiB of encrypted RAM, one vCPU and no devices.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            initrd: None,
            cmdline: String::new(),
            disks: Vec::new(),
            taps: Vec::new(),
            memory: 256 * MIB,
            cpus: 1,
            clear_pages: None,
            clear_share: None,
            boot_clear_pages: None,
            boot_clear_for: Duration::from_secs(60),
            encryption: true,
            api_sock: None,
            protection: Protection::default(),
            policy: Policy::default(),
            trace: None,
            lock_to: Vec::new(),
            lock_unless_pinged: None,
            seccomp: true,
            landlock: true,
        }
    }

    /// Checks the settings, without opening anything.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let (pages, cpus) = (self.clear_pages(), self.cpus);
        let devices = self.disks.len() + self.taps.len();
        if !(1..=MAX_CPUS).contains(&cpus) {
            Err(ConfigError::Cpus(cpus))
        } else if !self.memory.is_multiple_of(MIB) || !(2 * MIB..=MAX_MEMORY).contains(&self.memory)
        {
            Err(ConfigError::Memory(self.memory))
        } else if pages < min_clear_pages(cpus) {
            Err(ConfigError::ClearTooSmall { pages, cpus })
        } else if !self
            .clear_share
            .is_none_or(|share| share > 0.0 && share <= 1.0)
        {
            Err(ConfigError::Share)
        } else if self.boot_clear_pages.is_some_and(|boot| boot < pages) {
            Err(ConfigError::BootClearTooSmall(pages))
        } else if devices > VIRTIO_IRQS.len() {
            Err(ConfigError::TooManyDevices(devices))
        } else if self.cmdline.contains('\0') {
            Err(ConfigError::NulInCmdline)
        } else {
            (self.taps.iter()).try_for_each(|name| Tap::check_name(name))?;
            self.validate_periods()?;
            self.recipients().map(drop)
        }
    }

    fn validate_periods(&self) -> Result<(), ConfigError> {
        let periods = [
            ("--drop-keys-after", Some(self.protection.drop_keys_after)),
            ("--rekey-after", Some(self.protection.rekey_after)),
            ("--seal-idle-after", self.protection.seal_idle_after),
            ("--lock-unless-pinged", self.lock_unless_pinged),
        ];
        let is_short = |period: Option<Duration>| period.is_some_and(|p| p < SHORTEST_PERIOD);
        let short = periods.into_iter().find(|(_, period)| is_short(*period));
        short.map_or(Ok(()), |(flag, _)| Err(ConfigError::Period(flag)))
    }

    pub(crate) fn recipients(&self) -> Result<Option<Recipients>, ConfigError> {
        match (self.lock_to.is_empty(), self.lock_unless_pinged) {
            (true, None) => Ok(None),
            (true, Some(_)) => Err(ConfigError::Needs("--lock-unless-pinged", "--lock-to")),
            _ if !self.encryption => Err(ConfigError::Needs("--lock-to", "--encryption on")),
            _ => Ok(Some(Recipients::parse(&self.lock_to)?)),
        }
    }

    pub(crate) fn sandbox(&self) -> Sandbox {
        let (seccomp, landlock) = (self.seccomp, self.landlock);
        Sandbox { seccomp, landlock }
    }

    /// The size of Clear, chosen or not. A share starts at the floor.
    pub(crate) fn clear_pages(&self) -> usize {
        match self.clear_share {
            Some(_) => min_clear_pages(self.cpus),
            None => (self.clear_pages).unwrap_or_else(|| default_clear_pages(self.cpus)),
        }
    }

    /// Ours come first. So they precede any `--`, and the user's override them.
    pub(crate) fn full_cmdline(&self) -> String {
        let root = match self.disks.first() {
            Some(disk) if disk.read_only => " root=/dev/vda ro",
            Some(_) => " root=/dev/vda rw",
            None => "",
        };
        let space = if self.cmdline.is_empty() { "" } else { " " };
        format!(
            "console=ttyS0 reboot=k panic=-1{root}{space}{}",
            self.cmdline
        )
    }
}
