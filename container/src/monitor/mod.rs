//! The process that has a container's VM. However the container ends, it wipes.
//!
//! It waits on its link to the proxy for the word to start. It answers `None` when the container is
//! made, and with an [`Ending`] when the VM is gone.

mod boot;
mod mount_points;
mod network;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use container_protocol::{Answer, Container, ON_DEMAND, PORT, ROOT, Stop, receive, send};
use control::host::Kind;
use control::{End, Signals};
use images::Image;
use memory_backend::ClearRange;
use memory_backend::host::keep_way_to_key_module;
use parking_lot::Mutex;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use serde::{Deserialize, Serialize};
use vmm::{ControlError, Controller, DiskConfig, Exit, Host, Vm, VmConfig, VsockConfig};

use crate::cgroup::Cgroup;
use crate::config::Plan;
use crate::error::{During, Error, Result, printable};
use crate::kept::{Claims, Drafts, Kept};
use crate::locks;
use crate::served::ServedDisk;
use crate::store::{API_SOCKET, Folder, MONITOR_LOCK};
use crate::words::in_annotations;
use boot::BootConsole;
use network::Network;

/// Clear while the guest holds only Debian's kernel and the agent.
const BOOT_CLEAR_PAGES: usize = 32768;
/// How long a guest may take to write out its volumes, before it is wiped all the same.
const WRITE_OUT: Duration = Duration::from_secs(60);

/// Why the VM is gone.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum Ending {
    #[error("the container's VM was stopped")]
    Stopped,
    /// Under a container that may have been running.
    #[error("the container's VM was wiped")]
    Wiped,
    #[error("{0}")]
    Failed(String),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Why a guest has not written out its volumes.
#[derive(Debug, thiserror::Error)]
enum Unwritten {
    #[error("the VM was locked")]
    Locked,
    #[error("the guest did not answer")]
    Silent,
    /// In the agent's words.
    #[error("{0}")]
    Agent(String),
    #[error(transparent)]
    Resume(#[from] ControlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// This process, once it is ready for the word to start. All signals are blocked.
pub(crate) struct Monitor {
    claims: (UnixDatagram, Claims),
    _lock: File,
}

impl Monitor {
    /// Its messages go to the container's `terminal`, if there is one.
    pub(crate) fn new(folder: &Folder, terminal: Option<OwnedFd>, claims: Claims) -> Result<Self> {
        detach(terminal)?;
        Ok(Self {
            claims: (network::claim()?, claims),
            _lock: folder.hold(MONITOR_LOCK)?,
        })
    }

    /// The rest of the process's life.
    pub(crate) fn run(self, plan: &Plan, image: &Image, folder: &Folder, link: &UnixStream) -> u8 {
        let ending = match receive::<()>(link) {
            Ok(()) => run_vm(plan, image, folder, link).unwrap_or_else(Ending::from),
            Err(_) => Ending::Stopped,
        };
        let _ = fs::remove_file(folder.link());
        drop(self.claims);
        let is_clean = matches!(ending, Ending::Stopped);
        if send(link, &Some(&ending)).is_err() && !is_clean {
            tracing::error!("{ending}");
        }
        // The lock lasts as long as the process, so that `delete` leaves none behind.
        std::process::exit((!is_clean).into())
    }
}

fn detach(terminal: Option<OwnedFd>) -> Result<()> {
    let no_core = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    let null = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .during("open /dev/null")?;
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

/// Says on `link` when the container is made, and stops when that closes. All signals are blocked.
pub(crate) fn run_vm(
    plan: &Plan,
    image: &Image,
    folder: &Folder,
    link: &UnixStream,
) -> Result<Ending> {
    locks::check_start(&folder.id, &plan.disks())?;
    let _drafts = Drafts::make(&plan.kept)?;
    plan.mount_points
        .iter()
        .for_each(|point| _ = mount_points::make(point));
    let (mut network, mut container) = (
        plan.has_network.then(Network::find).transpose()?,
        plan.container.clone(),
    );
    if let Some(network) = &network {
        container.network = network.for_guest()?;
    }
    container.hostname = rustix::system::uname().nodename().to_string_lossy().into();
    let (mut config, console) = (plan.vm.clone(), BootConsole::new());
    let (initrd, path) =
        boot::initrd(image).during(format_args!("read {}", image.initrd().display()))?;
    (config.kernel, config.initrd) = (image.kernel(), Some(path));
    config.interfaces = network.iter().flat_map(Network::devices).collect();
    config
        .disks
        .insert(0, DiskConfig::served(Arc::new(served_disk(plan, image)?)));
    config.vsock = Some(VsockConfig::new(folder.vsock(), 3));
    config.api_sock = Some(folder.file(API_SOCKET));
    if plan.has_network {
        announce(&config);
    }
    let final_clear = enlarge_for_boot(&mut config);

    let listener = folder.listen_to_guest(PORT)?;
    let host = Host {
        console: Box::new(console.clone()),
        listed_as: Some((
            Kind::Container,
            plan.name
                .clone()
                .unwrap_or_else(|| format!("{:.12}", folder.id)),
        )),
        on_lock: locks::recorder(
            folder,
            plan.name.clone(),
            plan.disks(),
            !plan.vm.lock_to.is_empty(),
        )?,
        on_fatal: Box::new(|fatal| tracing::error!("{fatal}. The VM was stopped, and wiped.")),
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
    plan.cgroup.iter().try_for_each(Cgroup::join)?;
    network.iter_mut().try_for_each(Network::join)?;
    folder.publish_api()?;

    let guest = Arc::new(Guest {
        vm: vm.controller(),
        console,
        kept: Arc::clone(&plan.kept),
        agent: Mutex::new(None),
        ending: Mutex::new(None),
    });
    let proxy = || link.try_clone().during("copy a socket");
    let (to_proxy, from_proxy) = (proxy()?, proxy()?);
    guest.on_thread("agent", move |guest| {
        match guest.make(&listener, &container, final_clear) {
            Ok(()) => _ = send(&to_proxy, &None::<Ending>),
            Err(error) => guest.end_with(error.into()),
        }
    })?;
    guest.on_thread("proxy", move |guest| {
        let _ = (&from_proxy).read(&mut [0]);
        guest.stop();
    })?;
    guest.obey_signals().during("watch for signals")?;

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

fn served_disk(plan: &Plan, image: &Image) -> Result<ServedDisk> {
    let mounts = plan
        .served
        .iter()
        .map(|(name, path)| (name.as_str(), path.as_path()));
    let modules = image.on_demand();
    let mut public = vec![(ROOT, Path::new(&plan.rootfs))];
    public.extend(modules.exists().then_some((ON_DEMAND, &*modules)));
    ServedDisk::new(&public, &mounts.collect::<Vec<_>>())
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

/// What the threads beside the VM share.
struct Guest {
    vm: Controller,
    console: BootConsole,
    kept: Arc<[Kept]>,
    /// The agent's connection, once the container is made. It is held while the guest stops.
    agent: Mutex<Option<UnixStream>>,
    /// Why this process has wiped the VM, if it has.
    ending: Mutex<Option<Ending>>,
}

impl Guest {
    fn on_thread(
        self: &Arc<Self>,
        name: &str,
        body: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<()> {
        let (guest, thread) = (Arc::clone(self), thread::Builder::new().name(name.into()));
        thread
            .spawn(move || body(&guest))
            .map(drop)
            .during("start a thread")
    }

    fn make(
        &self,
        listener: &UnixListener,
        container: &Container,
        final_clear: Option<ClearRange>,
    ) -> Result<()> {
        let (agent, _) = listener.accept().during("hear from the agent")?;
        self.console.close();
        if let Some(pages) = final_clear {
            let machine = self.vm.lifecycle().subject();
            machine.resize(pages).during("shrink Clear")?;
        }
        let made: Answer<()> = send(&agent, container)
            .and_then(|()| receive(&agent))
            .during("reach the agent")?;
        made.map_err(|reason| Error::Failed(printable(&reason)))?;
        // A stop waits, so that it leaves no plaintext half removed.
        let mut place = self.agent.lock();
        self.kept.iter().try_for_each(Kept::finish)?;
        *place = Some(agent);
        Ok(())
    }

    fn end_with(&self, ending: Ending) {
        self.ending.lock().get_or_insert(ending);
        self.vm.wipe();
    }

    /// Wipes, once the disks that are kept have been written out.
    fn stop(&self) {
        let mut agent = self.agent.lock();
        let with_volumes = agent
            .take()
            .filter(|_| self.kept.iter().any(|it| !it.read_only));
        let written = with_volumes.map_or(Ok(()), |agent| self.write_out(&agent));
        self.end_with(match written {
            Ok(()) => Ending::Stopped,
            // A wipe from outside has come first, and is why the guest is silent.
            Err(_) if matches!(self.vm.pause(), Err(ControlError::Ended)) => Ending::Wiped,
            Err(why) => Ending::Failed(format!("writes that were not synced may be lost: {why}")),
        });
    }

    fn write_out(&self, agent: &UnixStream) -> Result<(), Unwritten> {
        if self.vm.is_locked() {
            return Err(Unwritten::Locked);
        } else if self.vm.is_paused() {
            self.vm.resume()?;
        }
        // Each byte of a slow answer could start the socket's own timeout again.
        let (answered, answer) = std::sync::mpsc::channel::<Answer<()>>();
        let agent = agent.try_clone()?;
        let ask = move || {
            send(&agent, &Stop)
                .and_then(|()| receive(&agent))
                .map(|it| answered.send(it))
        };
        thread::Builder::new().spawn(ask)?;
        let answer = answer
            .recv_timeout(WRITE_OUT)
            .map_err(|_| Unwritten::Silent)?;
        answer.map_err(|reason| Unwritten::Agent(printable(&reason)))
    }

    /// A wipe waits behind neither a lock nor a stop.
    fn obey_signals(self: &Arc<Self>) -> io::Result<()> {
        let (guest, life) = (Arc::clone(self), self.vm.lifecycle().clone());
        let end = move |end| match end {
            End::Wipe => guest.end_with(Ending::Wiped),
            End::Stop => {
                let started = guest.on_thread("stop", Self::stop);
                started.unwrap_or_else(|error| guest.end_with(error.into()));
            }
        };
        Signals::block()?.obey_with(move || Some(life.clone()), end)
    }
}
