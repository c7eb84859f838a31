//! The operations of the runtime specification, and runc's additions.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use container_protocol::{Control, Listed, Process, Request, Usage, receive, send};
use images::Image;
use memory_backend::SetupError;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::config::{self, Changes, Plan};
use crate::error::{During, Error, Result, printable, refuse};
use crate::kept::{self, Claims};
use crate::monitor::{Join, Monitor, Tenant};
use crate::proxy::session::{self, Session};
use crate::proxy::{self, KILLED, Order, confine, terminal};
use crate::store::{
    self, FROZEN, Folder, LOG, MONITOR_LOCK, PROXY_LOCK, PROXY_SOCKET, Record, State, Status,
};
use crate::{LockRecord, hooks, locks, log, pods, sys};

/// The containers whose state is kept in one folder.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// That folder.
    pub root: PathBuf,
    /// The operator's file, if it is not `/etc/cryptvmm/oci.json`.
    pub config: Option<PathBuf>,
}

/// How an engine gets hold of a new process.
#[derive(Clone, Debug, Default)]
pub struct Handover {
    /// A file for its pid.
    pub pid_file: Option<PathBuf>,
    /// A Unix socket that is sent the master of its terminal.
    pub console_socket: Option<PathBuf>,
}

impl Handover {
    fn terminal(&self, process: &Process) -> Result<Option<OwnedFd>> {
        match (&self.console_socket, process.terminal) {
            (None, None) => Ok(None),
            (None, Some(_)) => refuse("a process with a terminal needs --console-socket"),
            (Some(_), None) => refuse("--console-socket needs a process with a terminal"),
            (Some(socket), Some(size)) => terminal::hand_over(socket, size)
                .map(Some)
                .during(format_args!("send a terminal to {}", socket.display())),
        }
    }

    fn write_pid(&self, pid: Pid) -> Result<()> {
        // containerd takes no newline.
        let text = pid.as_raw_pid().to_string();
        self.pid_file.iter().try_for_each(|file| {
            store::replace(file, text.as_bytes()).during(format_args!("write {}", file.display()))
        })
    }
}

/// The pid namespace of a new process.
enum Place {
    /// This process's.
    Beside,
    /// One of its own.
    Apart,
}

/// Forks a process that has all signals blocked and lacks `parents`, and returns once that has said
/// that it is ready.
fn spawn<T>(
    place: Place,
    name: &str,
    parents: T,
    body: impl FnOnce(UnixStream) -> u8,
) -> Result<(Pid, T)> {
    let (ours, theirs) = UnixStream::pair().during("make a socket")?;
    let earlier = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .during("block signals")?;
    let child = move || body(theirs);
    let forked = match place {
        Place::Beside => sys::fork((ours, parents), child),
        Place::Apart => sys::fork_apart((ours, parents), child),
    };
    earlier.thread_set_mask().during("unblock signals")?;
    let (pid, (link, parents)) = forked.during(format_args!("start {name}, which needs root"))?;
    proxy::hear(&link, name).map(|()| (pid, parents))
}

/// The API socket of the running container or pod with this name or id, or of the only one whose id starts so.
pub fn api_socket_of(id: &str) -> Result<PathBuf> {
    if let Some(folder) =
        store::find_in_pod(id)?.map_or_else(|| store::find_running(id), |it| Ok(Some(it)))?
    {
        return Ok(folder.read_record()?.link);
    }
    match LockRecord::find(id)? {
        Some(record) => refuse(format_args!(
            "container {id} has ended while it was locked. It can start again after: {}",
            record.way_out()
        )),
        None => refuse(format_args!(
            "no running container has the name {id:?}, or an id that starts so. `cryptvmm status` lists them."
        )),
    }
}

impl Runtime {
    /// Where the state is, unless an engine says otherwise.
    pub const USUAL_ROOT: &str = "/run/cryptvmm-oci";

    /// With the state in `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            config: None,
        }
    }

    /// Checks the bundle and starts the container's processes on the host. They take over this
    /// process's streams. The VM boots at [`Self::start`], since the network may come in between.
    pub fn create(&self, id: &str, bundle: &Path, handover: &Handover) -> Result<()> {
        locks::check_host()?;
        let bundle = fs::canonicalize(bundle)
            .during(format_args!("find the bundle {}", bundle.display()))?;
        let (plan, claims) = Plan::new(&bundle, self.config.as_deref(), Claims::new(&self.root))?;
        check_startable(id, &plan)?;
        let config = self.config.as_ref().map(std::path::absolute).transpose();
        let join = Join {
            id: id.into(),
            name: plan.name.clone(),
            config: config.during("find the current folder")?,
            bundle,
        };
        let cgroup = plan.cgroup.clone();
        let mut folder = Folder::create(&self.root, id)?;
        create_in(&mut folder, (plan, claims), join, handover).inspect_err(|_| {
            let _ = destroy(&folder);
            cgroup.iter().for_each(Cgroup::remove);
        })
    }

    /// Boots the VM, and returns when the container's command runs.
    pub fn start(&self, id: &str) -> Result<()> {
        let (folder, mut record) = self.in_status(id, Status::Created, "start")?;
        proxy::hear(&order(&folder, &Order::Start)?, "the container")?;
        record.state.status = Status::Running;
        hooks::run_all(record.hooks.poststart(), &record.state);
        Ok(())
    }

    /// The container's state.
    pub fn state(&self, id: &str) -> Result<State> {
        Ok(Folder::open(&self.root, id)?.load()?.state)
    }

    /// The state of each container, by id.
    pub fn list(&self) -> Result<Vec<State>> {
        let entries = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.during(format_args!("list {}", self.root.display()))?,
        };
        let state = |entry: fs::DirEntry| self.state(entry.file_name().to_str()?).ok();
        let mut states: Vec<_> = entries.flatten().filter_map(state).collect();
        states.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(states)
    }

    /// Sends `signal` to the container's first process, or to `all` of them. SIGKILL ends the VM.
    pub fn kill(&self, id: &str, signal: i32, all: bool) -> Result<()> {
        let folder = Folder::open(&self.root, id)?;
        match (folder.load()?.state, signal) {
            // All of no processes have had it. Engines ask so after the container has ended.
            (state, _) if state.status == Status::Stopped && all => Ok(()),
            (state, _) if state.status == Status::Stopped => Err(Error::Stopped(id.into())),
            (_, 0) => Ok(()),
            (state, _) => {
                locks::check_signal(&folder)?;
                let control = match signal {
                    libc::SIGKILL => return kill_proxy(&folder, state.pid),
                    _ if all => Control::SignalAll(signal),
                    _ => Control::Signal(signal),
                };
                order(&folder, &Order::Pass(control)).map(drop)
            }
        }
    }

    /// Removes a container that is not running, or with `force` any. It returns after the wipe.
    pub fn delete(&self, id: &str, force: bool) -> Result<()> {
        let folder = match Folder::open(&self.root, id) {
            Err(Error::Missing(_)) if force => return Ok(()),
            folder => folder?,
        };
        match folder.load().map(|record| record.state.status) {
            Ok(status @ (Status::Running | Status::Paused)) if !force => refuse(format_args!(
                "container {id} is {status}. Stop it first, or use --force."
            )),
            _ => destroy(&folder),
        }
    }

    /// Runs another process in the container, and returns its exit status. With `detach` it returns
    /// 0 once the process runs, and a process of the host stands for it.
    pub fn exec(
        &self,
        id: &str,
        changes: &Changes,
        handover: &Handover,
        detach: bool,
    ) -> Result<u8> {
        let (mut folder, record) = self.in_status(id, Status::Running, "exec in")?;
        if !folder.is_held(MONITOR_LOCK) {
            return refuse(format_args!("container {id} has no VM to run a process in"));
        }
        let process = config::for_exec(&record.state.bundle, changes)?;
        let start = |agent: &Agent| {
            let session = Session::start(agent, &process)?;
            session::watch_signals(process.terminal.is_some(), session.controller())
                .map(|()| session)
        };
        if !detach {
            if handover.console_socket.is_some() {
                return refuse("--console-socket needs --detach");
            }
            SigSet::all().thread_block().during("block signals")?;
            let _raw = process
                .terminal
                .and_then(|_| terminal::Raw::if_a_terminal());
            handover.write_pid(rustix::process::getpid())?;
            return Ok(start(&folder.agent())?
                .wait()
                .map_or(KILLED, |it| it.status));
        }
        let terminal = handover.terminal(&process)?;
        let first = open_proxy(&folder, record.state.pid).ok_or(Error::Stopped(id.into()))?;
        let (pid, ()) = spawn(Place::Apart, "the process's proxy", (), |parent| {
            let session = terminal::start_session(terminal)
                .during("start a session")
                .and_then(|()| record.cgroup.iter().try_for_each(Cgroup::join))
                .and_then(|()| confine::share_network(&first))
                .and_then(|()| confine::leave_host(&mut folder, None))
                .and_then(|()| start(&proxy::agent_from_inside(&folder)));
            proxy::tell(Some(parent), &session);
            session
                .ok()
                .and_then(Session::wait)
                .map_or(KILLED, |it| it.status)
        })?;
        handover
            .write_pid(pid)
            .inspect_err(|_| _ = kill_process(pid, Signal::KILL))?;
        Ok(0)
    }

    /// Stops the VM's vCPUs and devices, or in a pod the container's processes. It seals nothing.
    pub fn pause(&self, id: &str) -> Result<()> {
        set_paused(&self.in_status(id, Status::Running, "pause")?.0, true)
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self, id: &str) -> Result<()> {
        set_paused(&self.in_status(id, Status::Paused, "resume")?.0, false)
    }

    /// The container's processes, as its guest reports them.
    pub fn processes(&self, id: &str) -> Result<Vec<Listed>> {
        let (folder, _) = self.in_status(id, Status::Running, "list the processes of")?;
        let listed = folder.agent().ask(&Request::List).and_then(receive);
        let mut listed: Vec<Listed> = listed.during("reach the agent")?;
        listed
            .iter_mut()
            .for_each(|process| process.name = printable(&process.name));
        Ok(listed)
    }

    /// What the container uses, as its guest reports it.
    pub fn usage(&self, id: &str) -> Result<Usage> {
        let (folder, _) = self.in_status(id, Status::Running, "measure")?;
        folder.agent().usage()
    }

    fn in_status(&self, id: &str, wanted: Status, action: &str) -> Result<(Folder, Record)> {
        let folder = Folder::open(&self.root, id)?;
        let record = folder.load()?;
        match record.state.status {
            status if status == wanted => Ok((folder, record)),
            Status::Stopped => Err(Error::Stopped(id.into())),
            Status::Paused => refuse(format_args!(
                "cannot {action} container {id}: it is paused or locked"
            )),
            status => refuse(format_args!(
                "cannot {action} container {id}: it is {status}"
            )),
        }
    }
}

/// Before the container exists, since an engine does not recover well from a start that fails.
pub(crate) fn check_startable(id: &str, plan: &Plan) -> Result<()> {
    locks::check_start(id, &plan.disks())?;
    kept::recipients(&plan.kept)?;
    if plan.is_sandbox || !plan.vm.encryption {
        return Ok(());
    }
    match plan.vm.protection.key_root.settle() {
        Ok(_) => Ok(()),
        // An engine shows one line, and passes no flag and no variable.
        Err(SetupError::NoRoot(cause)) => refuse(format_args!(
            "cannot keep the root of the keys in the CPU: {cause}. Its --key-root chooses a weaker one, in \
             /etc/cryptvmm/host.json. With tpm, DMA or a crash dump can give \
             everything; with memory, so can any flawless image of RAM."
        )),
        Err(other) => refuse(other),
    }
}

pub(crate) fn guest_of(plan: &Plan) -> Result<Image> {
    match &plan.guest {
        Some(chosen) => Ok(Image::in_folder(chosen)),
        None => images::guest_for_the_engines(false).during("get the guest's kernel"),
    }
}

fn create_in(
    folder: &mut Folder,
    (plan, claims): (Plan, Claims),
    join: Join,
    handover: &Handover,
) -> Result<()> {
    let state = State {
        oci_version: store::OCI_VERSION.into(),
        id: folder.id.clone(),
        status: Status::Creating,
        pid: 0,
        bundle: join.bundle.clone(),
        rootfs: plan.rootfs.clone(),
        created: humantime::format_rfc3339_nanos(SystemTime::now()).to_string(),
        annotations: plan.annotations.clone(),
    };
    let mut record = Record {
        state,
        hooks: plan.hooks.clone(),
        link: folder.link(),
        cgroup: plan.cgroup.clone(),
        name: plan.name.clone(),
        pod: plan.pod.as_ref().map(|it| it.name.clone()),
        disks: plan.disks(),
        shared: plan.shared(),
    };
    if let Some(cgroup) = &plan.cgroup {
        cgroup.make(&plan.on_host)?;
    }
    let runs_once = plan.runs_once.clone();
    let pid = start_processes(folder, (plan, claims), &join, handover)?;
    record.state.pid = pid.as_raw_pid();
    folder
        .save(&record)
        .inspect_err(|_| _ = kill_process(pid, Signal::KILL))?;
    #[allow(deprecated, reason = "Docker sets up its network with one")]
    hooks::run(record.hooks.prestart(), &record.state)?;
    hooks::run(record.hooks.create_runtime(), &record.state)?;
    record.state.status = Status::Created;
    folder.save(&record)?;
    if let Some(marker) = &runs_once {
        fs::write(marker, "").during(format_args!("write {}", marker.display()))?;
    }
    handover.write_pid(pid)
}

/// Starts the proxy, and any monitor that it needs. Returns the proxy's pid.
///
/// The monitor is not the proxy's child, since all in the proxy's pid namespace die with it.
fn start_processes(
    folder: &mut Folder,
    (plan, claims): (Plan, Claims),
    join: &Join,
    handover: &Handover,
) -> Result<Pid> {
    let image = (!plan.is_sandbox).then(|| guest_of(&plan)).transpose()?;
    let (link, to_proxy) = match (&image, &plan.pod) {
        (None, _) => (None, None),
        (Some(image), Some(pod)) => {
            let start = |its, first, parents| start_for_a_pod(&plan, image, (its, first), parents);
            let link = pods::join((&claims.root, &pod.folder), (folder, join), start)?;
            (Some(link), None)
        }
        (Some(_), None) => Some(UnixStream::pair().during("make a socket")?).unzip(),
    };
    log::also_to(&folder.file(LOG))?;
    let terminal = handover.terminal(&plan.process)?;
    let for_errors = terminal.as_ref().map(OwnedFd::try_clone).transpose();
    let monitors = (to_proxy, for_errors.during("copy the terminal")?, claims);
    let proxy = |creator| proxy::run(&plan, folder, terminal, link, creator);
    let (pid, (to_proxy, terminal, claims)) =
        spawn(Place::Apart, "the container's process", monitors, proxy)?;
    let kill = |_: &Error| _ = kill_proxy(folder, pid.as_raw_pid());
    let Some((image, to_proxy)) = image.zip(to_proxy) else {
        if plan.is_sandbox && plan.is_kubernetes {
            let network = format!("/proc/{}/ns/net", pid.as_raw_pid());
            let pod = store::folder_of_pod(network.as_ref());
            pod.and_then(|pod| folder.belong_to(&pod))
                .inspect_err(kill)?;
        }
        return Ok(pid);
    };
    let started = spawn(Place::Beside, "the VM's process", (), |creator| {
        let proxy = pidfd_open(pid, PidfdFlags::empty()).during("find the container's process");
        let ready = proxy
            .and_then(|proxy| confine::share_network(&proxy))
            .and_then(|()| proxy::take_oom_score(&plan))
            .and_then(|()| Folder::open(&claims.root, &folder.id))
            .and_then(|own| Tenant::new((plan, claims), own, to_proxy))
            .and_then(|tenant| Monitor::new(tenant, terminal));
        proxy::tell(Some(creator), &ready);
        ready.map_or(1, |monitor| monitor.run_and_exit(&image, folder))
    });
    started.map(|_| pid).inspect_err(kill)
}

fn start_for_a_pod<T>(
    plan: &Plan,
    image: &Image,
    (folder, first): (Folder, UnixStream),
    parents: T,
) -> Result<T> {
    let started = spawn(Place::Beside, "the VM's process", parents, |creator| {
        let ready = confine::enter_network(plan)
            .and_then(|()| proxy::take_oom_score(plan))
            .and_then(|()| Monitor::for_a_pod(&folder, first));
        proxy::tell(Some(creator), &ready);
        ready.map_or(1, |monitor| monitor.run_and_exit(image, &folder))
    });
    started.map(|(_, parents)| parents)
}

fn order(folder: &Folder, order: &Order) -> Result<UnixStream> {
    let proxy = UnixStream::connect(folder.file(PROXY_SOCKET));
    let sent = proxy.and_then(|proxy| send(&proxy, order).map(|()| proxy));
    sent.map_err(|_| Error::Stopped(folder.id.clone()))
}

fn open_proxy(folder: &Folder, pid: i32) -> Option<OwnedFd> {
    let proxy = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
    // While the lock is held, the pid has not gone to another process.
    proxy.filter(|_| folder.is_held(PROXY_LOCK))
}

fn kill_proxy(folder: &Folder, pid: i32) -> Result<()> {
    match open_proxy(folder, pid).map(|proxy| pidfd_send_signal(proxy, Signal::KILL)) {
        None | Some(Err(rustix::io::Errno::SRCH)) => Ok(()),
        Some(sent) => sent.during("kill the container's process"),
    }
}

fn destroy(folder: &Folder) -> Result<()> {
    let record = folder.load().ok();
    if let Some(record) = &record {
        kill_proxy(folder, record.state.pid)?;
        folder.await_release(PROXY_LOCK);
        folder.await_release(MONITOR_LOCK);
        let _ = fs::remove_file(&record.link);
    }
    pods::remove(folder)?;
    if let Some(mut record) = record {
        record.cgroup.iter().for_each(Cgroup::remove);
        (record.state.status, record.state.pid) = (Status::Stopped, 0);
        hooks::run_all(record.hooks.poststop(), &record.state);
    }
    Ok(())
}

fn set_paused(folder: &Folder, is_wanted: bool) -> Result<()> {
    if !folder.is_held(MONITOR_LOCK) {
        // A pod's sandbox has nothing that runs.
        return Ok(());
    }
    let is_shared = folder.pod().is_some();
    if !is_shared || !is_wanted && folder.is_paused() {
        let state = if is_wanted { "Paused" } else { "Resumed" };
        let body = serde_json::json!({"state": state}).to_string();
        folder
            .api()
            .call("PATCH", "/vm", &body)
            .during("change the VM's state")?;
    }
    if is_shared {
        folder.agent().call(&Request::Freeze(is_wanted))?;
        let _ = fs::remove_file(folder.file(FROZEN));
        if is_wanted {
            fs::write(folder.file(FROZEN), "").during("save the state")?;
        }
    }
    Ok(())
}
