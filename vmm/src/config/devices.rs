//! The settings of each device. As JSON they are the bodies of Firecracker's API.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_devices::block::Source;

use super::Stamp;

/// One disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiskConfig {
    /// Its name in the API, and its serial number. If empty, it is `vda`, `vdb` and so on.
    #[serde(rename = "drive_id")]
    pub id: String,
    /// A raw image or a block device.
    #[serde(rename = "path_on_host")]
    pub path: PathBuf,
    /// Whether the guest is kept from writing.
    #[serde(rename = "is_read_only", default)]
    pub read_only: bool,
    /// Whether it comes first, and `root=` names it. See [`super::Dialect`].
    #[serde(rename = "is_root_device")]
    pub is_root: bool,
    /// The partition that `root=` names, in place of the whole disk.
    pub partuuid: Option<String>,
    /// Whether the guest's flushes reach the host's disk.
    #[serde(default)]
    pub cache_type: CacheType,
    #[serde(default)]
    io_engine: IoEngine,
    /// Limits on its requests.
    pub rate_limiter: Option<RateLimits>,
    /// Whether it is refused, and not passed through, unless it is one that we decrypt.
    #[serde(skip)]
    pub must_be_encrypted: bool,
    /// Whether the guest gets the file as it is, even if that is LUKS.
    #[serde(skip)]
    pub is_plain: bool,
    /// Whether all that is on it is public, so that the pages read from it stay outside Clear.
    #[serde(skip)]
    pub is_public: bool,
    /// The size of a sector for the guest: by default 512 bytes, unless its partition table is for the
    /// larger sectors of its cipher or device.
    #[serde(skip)]
    pub sector_size: Option<u32>,
    /// The file with its LUKS2 header, if that is detached.
    #[serde(skip)]
    pub header: Option<PathBuf>,
    /// What the disk was when its guest was saved.
    #[serde(skip)]
    pub(crate) stamp: Option<Stamp>,
    /// The user has named the file as a copy of that one.
    #[serde(skip)]
    pub(crate) is_copy: bool,
    #[serde(skip)]
    pub(crate) medium: Medium,
}

/// What holds a disk's bytes. Unless that is its path, the path only names it.
#[derive(Clone, Debug, Default)]
pub(crate) enum Medium {
    #[default]
    Path,
    Scratch(u64),
    Served(Arc<dyn Source>),
}

impl PartialEq for Medium {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path, Self::Path) => true,
            (Self::Scratch(one), Self::Scratch(other)) => one == other,
            (Self::Served(one), Self::Served(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}

impl Eq for Medium {}

impl DiskConfig {
    /// The disk at `path`.
    pub fn new(path: impl Into<PathBuf>, read_only: bool) -> Self {
        Self {
            id: String::new(),
            path: path.into(),
            read_only,
            is_root: false,
            partuuid: None,
            cache_type: CacheType::Writeback,
            io_engine: IoEngine::Sync,
            rate_limiter: None,
            must_be_encrypted: false,
            is_plain: false,
            is_public: false,
            sector_size: None,
            header: None,
            stamp: None,
            is_copy: false,
            medium: Medium::Path,
        }
    }

    /// A disk of so many `bytes` of zeros, under a random key that dies with the VM. Its file has no
    /// name, and takes room only as it is written.
    pub fn scratch(bytes: u64) -> Self {
        Self {
            medium: Medium::Scratch(bytes),
            cache_type: CacheType::Unsafe,
            ..Self::new("(scratch)", false)
        }
    }

    /// A read-only disk whose bytes the program supplies.
    pub fn served(source: Arc<dyn Source>) -> Self {
        Self {
            medium: Medium::Served(source),
            ..Self::new("(served)", true)
        }
    }

    /// Reads `FILE[,ro][,plain][,public][,sector=512|4096][,header=FILE]`, in any order. Any other comma belongs to the name.
    pub fn from_argument(text: &Path) -> Self {
        let (mut disk, mut name) = (Self::new("", false), text.as_os_str().as_bytes());
        while let Some(comma) = name.iter().rposition(|&byte| byte == b',') {
            match &name[comma + 1..] {
                b"ro" if !disk.read_only => disk.read_only = true,
                b"plain" if !disk.is_plain => disk.is_plain = true,
                b"public" if !disk.is_public => disk.is_public = true,
                b"sector=512" if disk.sector_size.is_none() => disk.sector_size = Some(512),
                b"sector=4096" if disk.sector_size.is_none() => disk.sector_size = Some(4096),
                word if word.starts_with(b"header=") && disk.header.is_none() => {
                    disk.header = Some(OsStr::from_bytes(&word[b"header=".len()..]).into());
                }
                _ => break,
            }
            name = &name[..comma];
        }
        disk.path = OsStr::from_bytes(name).into();
        disk
    }

    /// Gives a saved guest the file at `path`, which the user says is a copy of its disk.
    pub fn use_copy(&mut self, path: PathBuf) {
        (self.path, self.is_copy) = (path, true);
    }
}

/// What a guest's flush does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheType {
    /// Nothing.
    #[default]
    Unsafe,
    /// It waits for the host's disk.
    Writeback,
}

/// The two are the same here: each disk has a thread, so neither holds up a vCPU or another device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum IoEngine {
    #[default]
    Sync,
    Async,
}

/// One network interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetConfig {
    /// Its name in the API.
    #[serde(rename = "iface_id")]
    pub id: String,
    /// The tap behind it.
    #[serde(rename = "host_dev_name")]
    pub tap: String,
    /// By default it follows from the tap's name and the host's machine ID.
    pub guest_mac: Option<Mac>,
    /// Limits on what the guest receives.
    pub rx_rate_limiter: Option<RateLimits>,
    /// Limits on what it sends.
    pub tx_rate_limiter: Option<RateLimits>,
}

impl NetConfig {
    /// The interface `id` on `tap`, with no limits.
    pub fn new(id: impl Into<String>, tap: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            tap: tap.into(),
            guest_mac: None,
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        }
    }

    /// If none is chosen, a locally administered address. It is the same on each run, so that
    /// neighbours' ARP caches stay right, and differs between taps and between hosts.
    pub(crate) fn mac(&self) -> Mac {
        self.guest_mac.unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            (&self.tap, std::fs::read("/etc/machine-id").ok()).hash(&mut hasher);
            let [a, b, c, d, e, ..] = hasher.finish().to_le_bytes();
            Mac([0x06, a, b, c, d, e])
        })
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

/// Text that is no [`Mac`].
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a MAC address like 06:00:ac:10:00:02")]
pub struct MacError(String);

impl TryFrom<String> for Mac {
    type Error = MacError;

    fn try_from(text: String) -> Result<Self, MacError> {
        let is_pair = |part: &str| part.len() == 2 && part.bytes().all(|b| b.is_ascii_hexdigit());
        let byte = |part| u8::from_str_radix(part, 16).ok().filter(|_| is_pair(part));
        let bytes: Option<Vec<u8>> = text.split(':').map(byte).collect();
        (bytes.and_then(|bytes| bytes.try_into().ok()).map(Self)).ok_or(MacError(text))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// The vsock device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockConfig {
    /// The guest's address, from 3.
    pub guest_cid: u32,
    /// Where the host connects. The guest's connections go to this with `_PORT` added.
    pub uds_path: PathBuf,
    /// Firecracker takes it, and it names nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    vsock_id: Option<String>,
}

impl VsockConfig {
    /// The device of the guest `guest_cid`, at `uds_path`.
    pub fn new(uds_path: impl Into<PathBuf>, guest_cid: u32) -> Self {
        Self {
            guest_cid,
            uds_path: uds_path.into(),
            vsock_id: None,
        }
    }
}

/// What follows `,cid=` is no number.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a CID: a number from 3")]
pub struct NotACid(String);

impl FromStr for VsockConfig {
    type Err = NotACid;

    /// Reads `PATH[,cid=N]`.
    fn from_str(text: &str) -> Result<Self, NotACid> {
        let (path, cid) = text.rsplit_once(",cid=").unwrap_or((text, "3"));
        Ok(Self::new(
            path,
            cid.parse().map_err(|_| NotACid(cid.into()))?,
        ))
    }
}

/// The entropy device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntropyConfig {
    /// Limits on its requests.
    pub rate_limiter: Option<RateLimits>,
}

/// The balloon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonConfig {
    /// How much the guest is asked to give back.
    pub amount_mib: u32,
    /// Whether it may take that again when it runs out.
    pub deflate_on_oom: bool,
    /// Seconds between its reports of statistics, or 0 for none.
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    /// Whether it reports the memory that it frees, which is then destroyed.
    #[serde(default = "yes")]
    pub free_page_reporting: bool,
}

fn yes() -> bool {
    true
}

impl Default for BalloonConfig {
    /// Empty, with free page reporting.
    fn default() -> Self {
        Self {
            amount_mib: 0,
            deflate_on_oom: true,
            stats_polling_interval_s: 0,
            free_page_reporting: true,
        }
    }
}

/// Limits on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimits {
    /// In bytes.
    pub bandwidth: Option<TokenBucket>,
    /// In requests or packets.
    pub ops: Option<TokenBucket>,
}

impl RateLimits {
    /// Replaces those buckets of `limits` that `self` has.
    pub(crate) fn update(self, limits: &mut Option<Self>) {
        let limits = limits.get_or_insert_default();
        limits.bandwidth = self.bandwidth.or(limits.bandwidth);
        limits.ops = self.ops.or(limits.ops);
    }
}

/// A rate of `size` in each `refill_time`. If either is 0, there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenBucket {
    /// The tokens in a full bucket.
    pub size: u64,
    /// More tokens, which are spent first and never refilled.
    #[serde(default)]
    pub one_time_burst: u64,
    /// In milliseconds.
    pub refill_time: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disks_options_come_in_any_order_and_other_commas_are_its_name() {
        for (text, path, options) in [
            ("a,b", "a,b", (false, false, None)),
            ("a,ro,plain", "a", (true, true, None)),
            (
                "a,plain,b,sector=4096,ro",
                "a,plain,b",
                (true, false, Some(4096)),
            ),
            ("a,ro,ro", "a,ro", (true, false, None)),
        ] {
            let disk = DiskConfig::from_argument(text.as_ref());
            assert_eq!(disk.path, Path::new(path));
            assert_eq!((disk.read_only, disk.is_plain, disk.sector_size), options);
        }
    }
}
