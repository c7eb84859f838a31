//! The description of a VM, and the one place where it is validated.

mod cmdline;
mod description;
mod devices;
mod disk_keys;
pub(crate) mod json;
mod metadata;
mod sections;
pub mod settings;
mod shares;
mod size;
mod stamp;

use std::path::PathBuf;
use std::time::Duration;

use control::{Recipients, WrapError};
use memory_backend::{ClearRange, Policy, Protection, default_clear_pages, min_clear_pages};
use virtio_devices::net::{Publish, PublishError, Tap, TapError};
use virtio_devices::share::{Share, ShareError};
use virtio_devices::vsock;

use crate::layout::{LAST_PIC_IRQ, VIRTIO_IRQS};
use crate::sandbox::Sandbox;
pub use cmdline::Dialect;
pub use description::Description;
#[cfg(feature = "fuzzing")]
pub use description::fuzz_description;
pub(crate) use devices::Medium;
pub use devices::{
    BalloonConfig, CacheType, DiskConfig, EntropyConfig, Mac, NetConfig, NotACid, RateLimits,
    TokenBucket, VsockConfig,
};
pub(crate) use disk_keys::KeyFile;
pub use disk_keys::{DiskKeys, UnwrapError};
pub use json::JsonError;
pub use metadata::{DEFAULT_MMDS_LIMIT, MmdsConfig};
pub(crate) use sections::{BootSource, MachineConfig, MetricsConfig};
pub use sections::{Level, LoggerConfig};
use settings::{OnPanic, OnReboot};
pub use shares::ShareConfig;
pub use size::{ClearSize, SizeError, parse_pages, parse_range, parse_size};
pub(crate) use stamp::{FileStamp, Stamp};

/// The most vCPUs that a VM can have.
pub const MAX_CPUS: usize = 32;
const MAX_BAYS: usize = 80;
const MIB: usize = 1 << 20;
const MAX_MEMORY: usize = 1 << 42;
const SHORTEST_PERIOD: Duration = Duration::from_millis(20);

/// Everything that describes a VM.
#[derive(Clone, Debug)]
pub struct VmConfig {
    /// A bzImage, or an ELF kernel with or without a PVH entry point.
    pub kernel: PathBuf,
    /// Whether a bzImage is unpacked on the host, where it can be.
    pub unpack_kernel: bool,
    /// Whether pages of the kernel, the initrd and public disks stay outside Clear.
    pub public_pages: bool,
    /// Where a saved guest has its kernel's code.
    pub(crate) kernel_code: memory_backend::KernelCode,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's arguments.
    pub cmdline: String,
    /// How the VMM's own arguments join them.
    pub dialect: Dialect,
    /// The guest's `/dev/vda`, `/dev/vdb` and so on.
    pub disks: Vec<DiskConfig>,
    /// What opens those that are encrypted.
    pub disk_keys: DiskKeys,
    /// Whether a key among those that opens no disk is an error, since one may have lost its header.
    pub disk_keys_must_open: bool,
    /// The IDs of drives whose guest gets any file as it is, even one that is LUKS.
    pub plain_drives: Vec<String>,
    /// Where scratch disks are kept; by default `/var/tmp`.
    pub scratch_folder: Option<PathBuf>,
    /// Folders of the host that the guest can mount.
    pub shares: Vec<ShareConfig>,
    /// How many disks and shared folders can be [put in](crate::Controller::plug) while it runs.
    pub bays: usize,
    /// The taps behind the guest's `eth0`, `eth1` and so on.
    pub taps: Vec<String>,
    /// More network interfaces, after those.
    pub interfaces: Vec<NetConfig>,
    /// Ports to forward to one more interface, which passt serves.
    pub publish: Vec<Publish>,
    /// Sockets between the guest and the host.
    pub vsock: Option<VsockConfig>,
    /// A source of random bytes.
    pub entropy: Option<EntropyConfig>,
    /// A way for the guest to give memory back.
    pub balloon: Option<BalloonConfig>,
    /// Where the guest finds the metadata service.
    pub mmds: Option<MmdsConfig>,
    /// What that service holds at the start.
    pub metadata: Option<mmds::Document>,
    /// The most bytes that it can hold: by default 51200. A VM with none of these three has no room
    /// for metadata.
    pub mmds_size_limit: Option<usize>,
    /// Whether the guest can have the time of its boot logged, as under Firecracker.
    pub boot_timer: bool,
    /// Only given back to the launcher: there are no diff snapshots.
    pub(crate) track_dirty_pages: bool,
    /// RAM in bytes: a whole number of MiB.
    pub memory: usize,
    /// From 1 to [`MAX_CPUS`].
    pub cpus: usize,
    /// Whether the guest sees them as pairs of threads. Their number is then 1 or even.
    pub smt: bool,
    /// The size of Clear; by default 1024 pages, or 128 for each vCPU if that is more.
    pub clear_pages: Option<ClearRange>,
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
    /// What follows when the guest reboots.
    pub on_reboot: OnReboot,
    /// What follows when its kernel panics.
    pub on_panic: OnPanic,
    /// Whether the vCPU, device and pager threads run under a seccomp filter.
    pub seccomp: bool,
    /// Whether they run under Landlock, where the kernel has it.
    pub landlock: bool,
}

/// What can be put into a bay.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a VM has few")]
pub enum Plug {
    /// A disk, which is opened as one of [`VmConfig::disks`] is.
    Disk(DiskConfig),
    /// Folders of the host.
    Share(ShareConfig),
}

/// A setting that is wrong whatever the files hold and whatever the host is.
#[derive(Debug, thiserror::Error)]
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
    #[error("{0} devices are too many. Use at most {max}.", max = VIRTIO_IRQS.len())]
    TooManyDevices(usize),
    /// More bays than the firmware has names for.
    #[error("{0} disks and shared folders are too many. Use at most {MAX_BAYS}.")]
    TooManyBays(usize),
    /// More devices than lines of the 8259s.
    #[error("with noapic there are interrupts for {0} devices. Use fewer, or do without noapic.")]
    TooManyForPic(usize),
    /// Threads come in pairs.
    #[error("with smt, the number of vCPUs must be 1 or even, and not {0}")]
    Smt(usize),
    /// Two devices have what must be unique.
    #[error("two devices have the same {0}: {1}")]
    Repeated(&'static str, String),
    /// Two disks are the root.
    #[error("only one drive can have is_root_device")]
    TwoRoots,
    /// It would not be one word on the kernel's command line.
    #[error("partuuid {0:?} is not one")]
    Partuuid(String),
    /// The vsock address is impossible.
    #[error("{0}")]
    Cid(String),
    /// The balloon would not fit.
    #[error("a balloon with an amount_mib of {0} is larger than the guest's memory")]
    Balloon(u32),
    /// A shared folder's tag is impossible.
    #[error(transparent)]
    Tag(#[from] ShareError),
    /// A tap's name is impossible.
    #[error(transparent)]
    Tap(#[from] TapError),
    /// The ports cannot be published together.
    #[error(transparent)]
    Publish(#[from] PublishError),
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
    /// The guest could not reach the metadata service.
    #[error("network_interfaces names none, so the guest would have no MMDS")]
    NoMmdsInterface,
    /// The metadata service is on an interface that does not exist.
    #[error("network_interfaces: there is no {0:?} for MMDS. Add the interface first.")]
    MmdsInterface(String),
    /// The metadata service would hide an address that is in real use.
    #[error("ipv4_address {0} is not link-local. Use 169.254.1.0 to 169.254.254.255.")]
    MmdsAddress(std::net::Ipv4Addr),
    /// The metadata service would be too large.
    #[error("--mmds-size-limit {0} is too large. Use at most {max}.", max = mmds::MAX_LIMIT)]
    MmdsLimit(usize),
}

impl VmConfig {
    /// The defaults for `kernel`: 256 MiB of encrypted RAM, one vCPU and no devices.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            unpack_kernel: true,
            public_pages: true,
            kernel_code: Default::default(),
            initrd: None,
            cmdline: String::new(),
            dialect: Dialect::Cryptvmm,
            disks: Vec::new(),
            disk_keys: DiskKeys::default(),
            disk_keys_must_open: false,
            plain_drives: Vec::new(),
            scratch_folder: None,
            shares: Vec::new(),
            bays: 0,
            taps: Vec::new(),
            interfaces: Vec::new(),
            publish: Vec::new(),
            vsock: None,
            entropy: None,
            balloon: None,
            mmds: None,
            metadata: None,
            mmds_size_limit: None,
            boot_timer: false,
            track_dirty_pages: false,
            memory: 256 * MIB,
            cpus: 1,
            smt: false,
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
            on_reboot: OnReboot::Exit,
            on_panic: OnPanic::Fail,
            seccomp: true,
            landlock: true,
        }
    }

    /// Checks the settings, without opening anything.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let (pages, cpus) = (self.clear_pages().least(), self.cpus);
        // The bays need one line between them.
        let devices = self.device_count() + self.bays.min(1);
        if !(1..=MAX_CPUS).contains(&cpus) {
            Err(ConfigError::Cpus(cpus))
        } else if !self.memory.is_multiple_of(MIB) || !(2 * MIB..=MAX_MEMORY).contains(&self.memory)
        {
            Err(ConfigError::Memory(self.memory))
        } else if self.smt && cpus > 1 && cpus % 2 == 1 {
            Err(ConfigError::Smt(cpus))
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
        } else if self.bays > MAX_BAYS {
            Err(ConfigError::TooManyBays(self.bays))
        } else if self.cmdline.contains('\0') {
            Err(ConfigError::NulInCmdline)
        } else {
            let resolved = self.resolved();
            resolved.validate_devices()?;
            resolved.validate_mmds()?;
            validate_periods(&self.protection, self.lock_unless_pinged)?;
            self.recipients().map(drop)
        }
    }

    fn validate_devices(&self) -> Result<(), ConfigError> {
        let (disks, nets) = (|| self.disks.iter(), || self.interfaces.iter());
        nets().try_for_each(|net| Tap::check_name(&net.tap))?;
        Publish::check(&self.publish)?;
        let tags = || self.shares.iter().map(|share| share.tag.clone());
        tags().try_for_each(|tag| Share::check_tag(&tag))?;
        for (what, value) in [
            ("drive_id", repeated(disks().map(|disk| disk.id.clone()))),
            ("iface_id", repeated(nets().map(|net| net.id.clone()))),
            ("tag", repeated(tags())),
            ("tap", repeated(nets().map(|net| net.tap.clone()))),
            (
                "guest_mac",
                repeated(nets().map(NetConfig::mac)).map(Into::into),
            ),
        ] {
            value.map_or(Ok(()), |value| Err(ConfigError::Repeated(what, value)))?;
        }
        if let Some(vsock) = &self.vsock {
            vsock::check_cid(vsock.guest_cid).map_err(|e| ConfigError::Cid(e.to_string()))?;
        }
        let is_bad = |id: &String| id.is_empty() || id.contains(|c: char| c <= ' ' || c == '"');
        let balloon = self.balloon.as_ref().map_or(0, |b| b.amount_mib);
        // The last line is ACPI's.
        let on_pic = (LAST_PIC_IRQ - VIRTIO_IRQS.start) as usize + usize::from(!self.uses_acpi());
        if disks().filter(|disk| disk.is_root).count() > 1 {
            Err(ConfigError::TwoRoots)
        } else if let Some(id) = disks().filter_map(|d| d.partuuid.clone()).find(is_bad) {
            Err(ConfigError::Partuuid(id))
        } else if balloon as usize > self.memory / MIB {
            Err(ConfigError::Balloon(balloon))
        } else if self.uses_pic() && self.device_count() > on_pic {
            Err(ConfigError::TooManyForPic(on_pic))
        } else {
            Ok(())
        }
    }

    /// The same machine with the root disk first, every device named and every tap an interface
    /// with its address.
    pub(crate) fn resolved(&self) -> Self {
        let mut config = self.clone();
        config.disks.sort_by_key(|disk| !disk.is_root);
        for (letter, disk) in ('a'..).zip(&mut config.disks) {
            if disk.id.is_empty() {
                disk.id = format!("vd{letter}");
            }
        }
        for (index, share) in config.shares.iter_mut().enumerate() {
            if share.tag.is_empty() {
                share.tag = format!("share{index}");
            }
        }
        let taps = (0..).zip(config.taps.drain(..));
        let taps = taps.map(|(index, tap)| NetConfig::new(format!("eth{index}"), tap));
        config.interfaces.splice(..0, taps);
        (config.interfaces.iter_mut()).for_each(|net| net.guest_mac = Some(net.mac()));
        config
    }

    pub(crate) fn device_count(&self) -> usize {
        let single = [
            !self.publish.is_empty(),
            self.vsock.is_some(),
            self.entropy.is_some(),
            self.balloon.is_some(),
        ];
        let single = single.into_iter().filter(|&is_there| is_there).count();
        self.disks.len() + self.shares.len() + self.taps.len() + self.interfaces.len() + single
    }

    pub(crate) fn recipients(&self) -> Result<Option<Recipients>, ConfigError> {
        match (self.lock_to.is_empty(), self.lock_unless_pinged) {
            (true, None) => Ok(None),
            (true, Some(_)) if self.encryption && control::host::is_set_up() => Ok(None),
            (true, Some(_)) => Err(ConfigError::Needs("--lock-unless-pinged", "--lock-to")),
            _ if !self.encryption => Err(ConfigError::Needs("--lock-to", "--encryption on")),
            _ => Ok(Some(Recipients::parse(&self.lock_to)?)),
        }
    }

    pub(crate) fn can_restart(&self) -> bool {
        self.on_reboot == OnReboot::Restart || self.on_panic == OnPanic::Restart
    }

    pub(crate) fn sandbox(&self) -> Sandbox {
        let (seccomp, landlock) = (self.seccomp, self.landlock);
        Sandbox { seccomp, landlock }
    }

    /// The size of Clear, chosen or not. A share starts at the floor.
    pub fn clear_pages(&self) -> ClearRange {
        match (self.clear_share, self.clear_pages) {
            (Some(_), _) => min_clear_pages(self.cpus).into(),
            (None, chosen) => chosen.unwrap_or(default_clear_pages(self.cpus).into()),
        }
    }
}

/// Refuses a period so short that it must be a mistake.
pub fn validate_periods(
    protection: &Protection,
    ping: Option<Duration>,
) -> Result<(), ConfigError> {
    let periods = [
        ("--drop-keys-after", Some(protection.drop_keys_after)),
        ("--rekey-after", Some(protection.rekey_after)),
        ("--seal-idle-after", protection.seal_idle_after),
        ("--lock-unless-pinged", ping),
    ];
    let is_short = |period: Option<Duration>| period.is_some_and(|p| p < SHORTEST_PERIOD);
    let short = periods.into_iter().find(|(_, period)| is_short(*period));
    short.map_or(Ok(()), |(flag, _)| Err(ConfigError::Period(flag)))
}

fn repeated<T: PartialEq>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut items: Vec<_> = items.collect();
    let at = (0..items.len()).find(|&at| items[..at].contains(&items[at]))?;
    Some(items.swap_remove(at))
}
