//! The operations of the runtime specification, and runc's additions.

mod create;
mod spawn;

use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use container_protocol::{Control, Listed, Request, Usage, receive, send};
use nix::sys::signal::SigSet;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::config::{self, Changes};
use crate::error::{During, Error, Result, printable, refuse};
use crate::proxy::session::{self, Session};
use crate::proxy::{self, KILLED, Order, confine, terminal};
use crate::store::{
    self, FROZEN, Folder, MONITOR_LOCK, PROXY_LOCK, PROXY_SOCKET, Record, State, Status,
};
use crate::{LockRecord, hooks, locks, pods};
pub(crate) use create::{check_startable, guest_of};
pub use spawn::Handover;
use spawn::{Place, spawn};

/// The containers whose state is kept in one folder.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// That folder.
    pub root: PathBuf,
    /// The operator's file, if it is not `/etc/cryptvmm/oci.json`.
    pub config: Option<PathBuf>,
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

    /// The same for the engine that runs the container `wanted`, with its whole id, if there is none such here.
    pub fn or_of_its_engine(&self, wanted: &str) -> Result<(Self, String)> {
        let elsewhere = match Folder::open(&self.root, wanted) {
            Ok(_) => None,
            Err(_) => store::find_running(wanted)?,
        };
        let found = elsewhere.and_then(|it| Some((Self::new(it.path.parent()?), it.id)));
        Ok(found.unwrap_or((self.clone(), wanted.into())))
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
