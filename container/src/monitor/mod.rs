//! The process that has the VM of a container or a pod. However the last container ends, it wipes.
//!
//! It waits on its link to each proxy for the word to start. It answers `None` when the container is
//! made, and with an [`Ending`] when the container has no VM any more.

mod bays;
mod boot;
mod guest;
mod house;
mod mount_points;
mod network;
mod pod;
mod tenant;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use container_protocol::{Machine, ON_DEMAND, PORT};
use control::host::Kind;
use control::{End, Signals};
use images::Image;
use memory_backend::ClearRange;
use memory_backend::host::keep_way_to_key_module;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use vmm::{DiskConfig, Exit, Host, Vm, VmConfig, VsockConfig};

use crate::cgroup::Cgroup;
use crate::error::{During, Error, Result};
use crate::served::ServedDisk;
use crate::store::{API_SOCKET, Folder, LOG, MONITOR_LOCK, POD_SOCKET};
use crate::words::in_annotations;
use crate::{locks, log};
use boot::BootConsole;
use guest::{Boot, Guest};
use house::{House, on_thread};
use network::Network;
pub(crate) use pod::Join;
pub(crate) use tenant::{Ending, Tenant};

/// Clear while the guest holds only Debian's kernel and the agent.
const BOOT_CLEAR_PAGES: usize = 32768;

/// This process, once it is ready for the word to start. All signals are blocked.
pub(crate) struct Monitor {
    house: Arc<House>,
    network: Option<UnixDatagram>,
    _lock: Option<File>,
}

impl Monitor {
    /// For one container. Its messages go to the container's `terminal`, if there is one.
    pub(crate) fn new(tenant: Tenant, terminal: Option<OwnedFd>) -> Result<Self> {
        detach(terminal)?;
        let network = Some(network::claim()?);
        Ok(Self {
            network,
            ..Self::in_this_process(tenant)?
        })
    }

    /// The same for a command that needs a VM for a moment.
    pub(crate) fn in_this_process(tenant: Tenant) -> Result<Self> {
        let house = Arc::<House>::default();
        house.take_in(tenant)?;
        Ok(Self {
            house,
            network: None,
            _lock: None,
        })
    }

    /// For a pod, whose `first` container is about to ask. It keeps no stream of that one's open.
    pub(crate) fn for_a_pod(folder: &Folder, first: UnixStream) -> Result<Self> {
        detach(Some(open_null()?.into()))?;
        log::also_to(&folder.file(LOG))?;
        let monitor = Self {
            house: Arc::default(),
            network: Some(network::claim()?),
            _lock: Some(folder.hold(MONITOR_LOCK)?),
        };
        let listener =
            UnixListener::bind(folder.file(POD_SOCKET)).during("listen for containers")?;
        let root = folder.path.parent().unwrap_or(&folder.path);
        pod::receive_all(&monitor.house, (first, listener), root.into()).map(|()| monitor)
    }

    /// The rest of the process's life. The VM's sockets are in `folder`.
    pub(crate) fn run_and_exit(mut self, image: &Image, folder: &Folder) -> u8 {
        let is_clean = matches!(self.run(image, folder), Ending::Stopped);
        // The locks last as long as the process, so that `delete` leaves none behind.
        std::process::exit((!is_clean).into())
    }

    /// Returns once the VM is gone, and each container has been told.
    pub(crate) fn run(&mut self, image: &Image, folder: &Folder) -> Ending {
        let ending = match self.house.await_founder() {
            Some(founder) => {
                run_vm(&self.house, &founder, image, folder).unwrap_or_else(Ending::from)
            }
            None => Ending::Stopped,
        };
        self.house.shut();
        self.network = None;
        for tenant in self.house.tenants() {
            tenant.release_disks();
            tenant.answer(&ending);
        }
        ending
    }
}

fn open_null() -> Result<File> {
    let null = File::options().read(true).write(true).open("/dev/null");
    null.during("open /dev/null")
}

fn detach(terminal: Option<OwnedFd>) -> Result<()> {
    let no_core = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    let null = open_null()?;
    process::setsid()
        .and_then(|_| rustix::stdio::dup2_stdin(&null))
        .and_then(|()| rustix::stdio::dup2_stdout(&null))
        .and_then(|()| terminal.map_or(Ok(()), rustix::stdio::dup2_stderr))
        // The engine must be able to unmount the bundle.
        .and_then(|()| process::chdir("/"))
        .and_then(|()| process::setrlimit(Resource::Core, no_core))
        .and_then(|()| process::set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .during("set up the VM's process")
}

fn run_vm(house: &Arc<House>, founder: &Tenant, image: &Image, folder: &Folder) -> Result<Ending> {
    let (plan, pod) = (&founder.plan, founder.plan.pod.as_ref());
    locks::check_start(&founder.folder.id, &plan.disks())?;
    let mut network = plan.has_network.then(Network::find).transpose()?;
    let machine = Machine {
        network: network
            .as_ref()
            .map(Network::for_guest)
            .transpose()?
            .unwrap_or_default(),
        sysctls: pod.map(|it| it.sysctls.clone()).unwrap_or_default(),
    };
    let (mut config, console) = (plan.vm.clone(), BootConsole::new());
    let (initrd, path) =
        boot::initrd(image).during(format_args!("read {}", image.initrd().display()))?;
    (config.kernel, config.initrd) = (image.kernel(), Some(path));
    config.interfaces = network.iter().flat_map(Network::devices).collect();
    config.disks = vec![modules(image)?];
    config.vsock = Some(VsockConfig::new(folder.vsock(), 3));
    config.api_sock = Some(folder.file(API_SOCKET));
    if plan.has_network {
        announce(&config);
    }
    let final_clear = enlarge_for_boot(&mut config);

    let listener = folder.listen_to_guest(PORT)?;
    let name = pod.map(|it| it.name.clone()).or(plan.name.clone());
    let (its_house, of_a_pod) = (Arc::clone(house), pod.map(|_| Arc::clone(house)));
    let host = Host {
        console: Box::new(console.clone()),
        listed_as: Some((
            Kind::Container,
            name.unwrap_or_else(|| format!("{:.12}", folder.id)),
        )),
        on_lock: Box::new(move |key| {
            let tenants = its_house.tenants();
            Vec::from_iter(tenants.iter().map(|it| (it.record_lock)(key)))
                .into_iter()
                .collect()
        }),
        on_fatal: Box::new(move |fatal| {
            let ending = Ending::Failed(format!("{fatal}. The VM was stopped, and wiped."));
            tracing::error!("{ending}");
            // A pod's VM has no stream of theirs.
            let tenants = of_a_pod.iter().flat_map(|house| house.tenants());
            tenants.for_each(|it| it.answer(&ending));
        }),
    };
    let vm = Vm::new(&config, host).map_err(|error| match doctor::quick_fix(&error) {
        Some(fix) => Error::Failed(format!("{} {fix}", in_annotations(&error))),
        None => Error::Failed(in_annotations(&error)),
    })?;
    drop(initrd);
    // A lock of the host that comes after this finds the VM's socket.
    locks::check_host()?;
    keep_way_to_key_module().during("open /dev/kvm")?;
    // Only now that the host's devices are open: a pod's cgroup may forbid them.
    let cgroup = pod.map_or(&plan.cgroup, |it| &it.cgroup);
    cgroup.iter().try_for_each(Cgroup::join)?;
    network.iter_mut().try_for_each(Network::join)?;

    let greeting = Some((listener, machine));
    let guest = Arc::new(Guest::new(
        vm.controller(),
        console,
        Boot {
            greeting,
            final_clear,
        },
    ));
    if let Some(sandbox) = pod.and_then(|it| it.keeper) {
        pod::follow_sandbox(house, sandbox)?;
    }
    obey_signals(house, &guest).during("watch for signals")?;
    house.open(&guest);

    let serial = vm.console();
    let exit = vm.run().during("run the VM")?;
    let ending = guest.ending.lock().take();
    match (exit, ending) {
        (Exit::Stopped, ending) => Ok(ending.unwrap_or(Ending::Wiped)),
        (exit, _) => {
            serial.drain(Duration::from_secs(1));
            let said = guest.console.close();
            Err(Error::Failed(
                format!("the container has ended, since {exit}. {said}")
                    .trim()
                    .into(),
            ))
        }
    }
}

fn modules(image: &Image) -> Result<DiskConfig> {
    let folder = image.on_demand();
    let entry = folder.exists().then_some((ON_DEMAND, &*folder));
    Ok(DiskConfig::served(Arc::new(ServedDisk::new(
        entry.as_slice(),
        &[],
    )?)))
}

fn announce(config: &VmConfig) {
    let clear = match (config.clear_share, config.clear_pages()) {
        _ if !config.encryption => {
            return tracing::warn!("this container's memory is not encrypted");
        }
        (Some(share), _) => format!("{}% of the pages in use", share * 100.0),
        (None, pages) => format!("{pages} pages (at most {} KiB)", pages.most() * 4),
    };
    let (mib, cpus) = (config.memory >> 20, config.cpus);
    tracing::info!("starting a VM of {mib} MiB and {cpus} vCPU, with a Clear of {clear}");
}

/// Returns the size to shrink to. A share, or a boot size that was asked for, is left to the VM.
fn enlarge_for_boot(config: &mut VmConfig) -> Option<ClearRange> {
    let is_fixed =
        config.encryption && config.clear_share.is_none() && config.boot_clear_pages.is_none();
    let pages = config
        .clear_pages
        .filter(|pages| is_fixed && pages.least() < BOOT_CLEAR_PAGES)?;
    config.clear_pages = Some(BOOT_CLEAR_PAGES.into());
    Some(pages)
}

/// A wipe waits behind neither a lock nor a stop.
fn obey_signals(house: &Arc<House>, guest: &Arc<Guest>) -> io::Result<()> {
    let (house, guest, life) = (
        Arc::clone(house),
        Arc::clone(guest),
        guest.vm.lifecycle().clone(),
    );
    let end = move |end| match end {
        End::Wipe => guest.end_with(Ending::Wiped),
        End::Stop => {
            let house = Arc::clone(&house);
            let started = on_thread("stop", move || house.close());
            started.unwrap_or_else(|error| guest.end_with(error.into()));
        }
    };
    Signals::block()?.obey_with(move || Some(life.clone()), end)
}
