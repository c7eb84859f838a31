//! Opens the virtio devices, wires them to KVM, and changes them while the guest runs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use control::Socket;
use kvm_ioctls::VmFd;
use mmds::{Endpoint, Store};
use virtio_devices::balloon::{self, Balloon};
use virtio_devices::net::Tap;
use virtio_devices::share::Share;
use virtio_devices::{Bucket, Counters, Device, GuestRam, MmioTransport, RateLimiter, Worker};

use super::drives::DriveHandle;
use super::wiring;
use crate::config::{KeyFile, RateLimits, ShareConfig, TokenBucket, VmConfig};
use crate::disk::{self, Opened};
use crate::error::{During, Error};
use crate::layout;
use crate::memory::Ram;

pub(crate) const PAGES_PER_MIB: u32 = 256;
/// The guest is alone on that network.
const PASST_GUEST_MAC: [u8; 6] = [0x06, 0, 172, 16, 0, 2];

/// What can be read or changed from outside, without waiting for a device's thread. Drives and
/// interfaces are in the order of the configuration.
#[derive(Default)]
pub(crate) struct Handles {
    pub(crate) drives: Vec<DriveHandle>,
    /// The limiters for receiving and sending.
    pub(crate) interfaces: Vec<[RateLimiter; 2]>,
    pub(crate) shares: Vec<Share>,
    pub(crate) balloon: Option<Balloon>,
    pub(crate) metadata: Option<Arc<Store>>,
}

/// A device's kind as Firecracker's metrics name it, and its ID if there can be several.
pub(crate) type Label = (&'static str, Option<String>);

/// The devices, wired to KVM.
#[derive(Default)]
pub(crate) struct Attached {
    pub(crate) transports: Vec<Arc<MmioTransport>>,
    pub(crate) workers: Vec<Worker>,
    pub(crate) counters: Vec<(Label, Counters)>,
    pub(crate) handles: Handles,
}

/// The devices of a resolved configuration, in the order of their addresses.
#[derive(Default)]
pub(crate) struct Devices {
    list: Vec<(Label, Device)>,
    handles: Handles,
    disks: Vec<Opened>,
    passt: Option<Tap>,
}

impl Devices {
    /// Those that need nothing of KVM. passt forks, so it comes before any key.
    pub(crate) fn open_disks_and_ports(config: &VmConfig, is_paused: bool) -> Result<Self, Error> {
        let passt =
            (!config.publish.is_empty()).then(|| Tap::passt(&config.publish, PASST_GUEST_MAC));
        let passt = passt.transpose()?;
        let open = |disk| disk::open(disk, config, is_paused);
        let share = |it: &ShareConfig| Share::open(&it.tag, &it.exports);
        Ok(Self {
            handles: Handles {
                shares: config.shares.iter().map(share).collect::<Result<_, _>>()?,
                ..Handles::default()
            },
            disks: config.disks.iter().map(open).collect::<Result<_, _>>()?,
            passt,
            ..Self::default()
        })
    }

    /// A restore has used the identity already.
    pub(crate) fn check_keys(&self, config: &VmConfig, is_restored: bool) -> Result<(), Error> {
        let mut used: Vec<_> = self.disks.iter().filter_map(Opened::opened_by).collect();
        used.extend(is_restored.then_some(KeyFile::Identity));
        if config.disk_keys_must_open {
            disk::check_all_were_used(&config.disk_keys, &used)?;
        }
        Ok(())
    }

    /// Whether a disk has a key, or one that is put in later may.
    pub(crate) fn need_room_for_keys(&self, config: &VmConfig) -> bool {
        config.disk_keys.are_given() || self.disks.iter().any(Opened::has_key)
    }

    pub(crate) fn open_the_rest(
        &mut self,
        config: &VmConfig,
        vsock: Option<&Socket>,
        ram: &Ram,
    ) -> Result<(), Error> {
        let disks = config.disks.iter().zip(std::mem::take(&mut self.disks));
        for (index, (disk, opened)) in disks.enumerate() {
            let handle = DriveHandle::new((disk, opened), limiter(disk.rate_limiter), ram, index)?;
            self.add("block", Some(&disk.id), Device::drive(&handle.drive));
            self.handles.drives.push(handle);
        }
        self.handles.metadata = ram.metadata_store(config)?;
        for net in &config.interfaces {
            let mut tap = Tap::open(&net.tap)?;
            if let Some(index) = config.mmds_interfaces().position(|it| it.id == net.id)
                && let (Some(store), Some(mmds)) = (self.handles.metadata.clone(), &config.mmds)
            {
                tap = tap.with_mmds(Endpoint::new(store, index, mmds.ipv4_address, mmds.version));
            }
            let [rx, tx] = [net.rx_rate_limiter, net.tx_rate_limiter].map(limiter);
            self.handles.interfaces.push([rx.clone(), tx.clone()]);
            let device = Device::limited_net(tap, net.mac().0, rx, tx);
            self.add("net", Some(&net.id), device);
        }
        if let Some(passt) = self.passt.take() {
            self.add("net", Some("passt"), Device::net(passt, PASST_GUEST_MAC));
        }
        if let Some((socket, settings)) = vsock.zip(config.vsock.as_ref()) {
            let listener = socket.listener().during("set up vsock")?;
            self.add(
                "vsock",
                None,
                Device::vsock(listener, &settings.uds_path, settings.guest_cid)?,
            );
        }
        if let Some(entropy) = &config.entropy {
            self.add(
                "entropy",
                None,
                Device::entropy(limiter(entropy.rate_limiter)),
            );
        }
        if let Some(settings) = &config.balloon {
            let balloon = Balloon::new(balloon::Options {
                target_pages: settings.amount_mib * PAGES_PER_MIB,
                deflate_on_oom: settings.deflate_on_oom,
                stats_interval: Duration::from_secs(settings.stats_polling_interval_s.into()),
                free_page_reporting: settings.free_page_reporting,
            });
            self.add(
                "balloon",
                None,
                Device::balloon(&balloon, Arc::clone(&ram.discard)),
            );
            self.handles.balloon = Some(balloon);
        }
        for (share, settings) in self.handles.shares.clone().iter().zip(&config.shares) {
            self.add("fs", Some(&settings.tag), Device::share(share));
        }
        Ok(())
    }

    fn add(&mut self, kind: &'static str, id: Option<&str>, device: Device) {
        self.list.push(((kind, id.map(Into::into)), device));
    }

    pub(crate) fn attach(self, vm: &VmFd, ram: &Arc<GuestRam>) -> io::Result<Attached> {
        let mut attached = Attached {
            handles: self.handles,
            ..Attached::default()
        };
        let windows = layout::virtio_windows(self.list.len(), 0);
        for ((label, device), window) in self.list.into_iter().zip(windows) {
            let (transport, worker) = wiring::connect(device, window, vm, ram)?;
            attached.counters.push((label, transport.counters()));
            attached.transports.push(transport);
            attached.workers.push(worker);
        }
        Ok(attached)
    }
}

fn limiter(limits: Option<RateLimits>) -> RateLimiter {
    let limiter = RateLimiter::default();
    set_limits(&limiter, limits.unwrap_or_default());
    limiter
}

/// A bucket that is not given stays as it is.
pub(crate) fn set_limits(limiter: &RateLimiter, limits: RateLimits) {
    let bucket = |bucket: TokenBucket| Bucket {
        size: bucket.size,
        one_time_burst: bucket.one_time_burst,
        refill_time: Duration::from_millis(bucket.refill_time),
    };
    (limits.bandwidth.into_iter()).for_each(|bytes| limiter.set_bandwidth(bucket(bytes)));
    (limits.ops.into_iter()).for_each(|ops| limiter.set_ops(bucket(ops)));
}
