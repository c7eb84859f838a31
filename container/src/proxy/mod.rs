//! The process that the engine takes for the container.

pub(crate) mod confine;
mod loopback;
mod memory;
mod resolver;
pub(crate) mod session;
pub(crate) mod terminal;
mod window;

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use container_protocol::relay::RESOLVER_PORT;
use container_protocol::{Answer, Control, Exited, Reason, receive, send};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::config::Plan;
use crate::error::{During, Error, Result, refuse};
use crate::monitor::Ending;
use crate::store::{Folder, PROXY_LOCK, PROXY_SOCKET, VSOCK};
use loopback::Loopback;
use session::{Session, exited_with};

/// The status of a process whose VM was wiped under it, as if by SIGKILL.
pub(crate) const KILLED: u8 = 137;
/// The status of a container that the runtime has failed.
const FAILED: u8 = 255;

/// What a command asks of the proxy.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// The [`Answer`] comes when the container's command runs.
    Start,
    Pass(Control),
}

enum Event {
    Start(UnixStream),
    Pass(Control),
}

struct Proxy<'a> {
    plan: &'a Plan,
    agent: Agent,
    /// A pod's sandbox has none.
    monitor: Option<Monitor>,
    events: Arc<Mutex<Receiver<Event>>>,
    lock: File,
    memory: memory::Limits,
}

/// The whole life of the process. It tells `creator` whether it is ready. All signals are blocked.
pub(crate) fn run(
    plan: &Plan,
    folder: &mut Folder,
    terminal: Option<OwnedFd>,
    monitor: Option<UnixStream>,
    creator: UnixStream,
) -> u8 {
    let proxy = Proxy::new(plan, folder, terminal, monitor);
    tell(Some(creator), &proxy);
    proxy.map_or(FAILED, Proxy::serve)
}

/// An engine shields itself from the host's OOM killer, and its children should not inherit that.
pub(crate) fn take_oom_score(plan: &Plan) -> Result<()> {
    let score = plan.process.oom_score_adj.to_string();
    fs::write("/proc/self/oom_score_adj", score).during("set oom_score_adj")
}

/// The way to the agent for a process that has [left the host](confine::leave_host).
pub(crate) fn agent_from_inside(folder: &Folder) -> Agent {
    let (vsock, id) = (VSOCK.into(), folder.id.clone());
    Agent { vsock, id }
}

/// Sends an [`Answer`] to one who may have stopped waiting.
pub(crate) fn tell<T>(asker: Option<UnixStream>, result: &Result<T>) {
    let answer: Answer<()> = result.as_ref().map(drop).map_err(Reason::new);
    asker.iter().for_each(|asker| _ = send(asker, &answer));
}

/// Waits for an [`Answer`] from `process`.
pub(crate) fn hear(link: &UnixStream, process: &str) -> Result<()> {
    let silent = |_| Error::Failed(format!("{process} has ended without a word"));
    let answer: Answer<()> = receive(link).map_err(silent)?;
    answer.map_err(|reason| Error::Failed(reason.to_string()))
}

impl<'a> Proxy<'a> {
    fn new(
        plan: &'a Plan,
        folder: &mut Folder,
        terminal: Option<OwnedFd>,
        monitor: Option<UnixStream>,
    ) -> Result<Self> {
        terminal::start_session(terminal).during("start a session")?;
        take_oom_score(plan)?;
        // With no FUSE, `podman top` fails. A pod's cgroup forbids the device.
        let open = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/fuse")
                .ok()
        };
        let window = (plan.is_podmans && monitor.is_some()).then(open).flatten();
        plan.cgroup.iter().try_for_each(Cgroup::join)?;
        confine::enter_network(plan)?;
        let lock = folder.hold(PROXY_LOCK)?;
        let listener =
            UnixListener::bind(folder.file(PROXY_SOCKET)).during("listen for commands")?;
        // Docker has no pods.
        let is_alone = monitor.is_some() && plan.pod.is_none();
        let questions = is_alone
            .then(|| folder.listen_to_guest(RESOLVER_PORT))
            .transpose()?;
        let loopback = (plan.is_kubernetes && plan.pod.is_some()).then(Loopback::take);
        let loopback = loopback.transpose().unwrap_or_else(|error| {
            tracing::warn!("`kubectl port-forward` will not reach this container: {error}");
            None
        });
        let memory = memory::Limits::open(plan.cgroup.as_ref());
        confine::leave_host(folder, window.as_ref())?;
        if let Some(device) = window {
            let agent = agent_from_inside(folder);
            thread::Builder::new()
                .spawn(move || window::serve(&device, agent))
                .during("start a thread")?;
        }

        let (sender, events) = channel();
        let (for_orders, agent) = (sender.clone(), agent_from_inside(folder));
        let relay = move || {
            questions.iter().for_each(resolver::serve);
            loopback.iter().for_each(|it| it.serve(&agent));
        };
        thread::Builder::new()
            .spawn(move || take_orders(&listener, &for_orders))
            .and_then(|_| thread::Builder::new().spawn(relay))
            .during("start a thread")?;
        let pass_on = move |control| _ = sender.send(Event::Pass(control));
        session::watch_signals(plan.process.terminal.is_some(), pass_on)?;
        Ok(Self {
            plan,
            agent: agent_from_inside(folder),
            monitor: monitor.map(Monitor::new),
            events: Arc::new(events.into()),
            lock,
            memory,
        })
    }

    fn serve(self) -> u8 {
        let exited = self.run_container();
        let status = match self.monitor.and_then(Monitor::stop) {
            None | Some(Ending::Stopped) => {
                if exited.is_some_and(|it| it.is_out_of_memory) {
                    self.memory.starve();
                }
                exited.map_or(KILLED, |it| it.status)
            }
            Some(ending) => {
                tracing::error!("{ending}");
                match ending {
                    Ending::Wiped => KILLED,
                    _ => FAILED,
                }
            }
        };
        // The lock lasts as long as the process, so that "stopped" is never said early.
        std::process::exit(status.into())
    }

    /// Returns how it has ended, unless the VM has ended first.
    fn run_container(&self) -> Option<Exited> {
        let starter = match self.await_start() {
            Ok(starter) => starter,
            Err(signal) => return u8::try_from(128 + signal).ok().map(exited_with),
        };
        let mark = || (&self.lock).write_all(b"started").during("save the state");
        let Some(monitor) = &self.monitor else {
            tell(Some(starter), &mark());
            while self.await_start().is_ok() {}
            return Some(exited_with(0));
        };
        let session = monitor
            .boot()
            .and_then(|()| Session::start(&self.agent, &self.plan.process));
        let session = session.and_then(|session| mark().map(|()| session));
        tell(Some(starter), &session);
        let Ok(session) = session else {
            return Some(exited_with(FAILED));
        };
        let (pass_on, events) = (session.controller(), Arc::clone(&self.events));
        let forward = move || {
            for event in events.lock().iter() {
                match event {
                    Event::Pass(control) => pass_on(control),
                    Event::Start(late) => tell(
                        Some(late),
                        &refuse::<()>("the container has been started already"),
                    ),
                }
            }
        };
        thread::Builder::new().spawn(forward).ok()?;
        session.wait()
    }

    /// Returns the one who has said `start`, or the signal that ends the container before that.
    fn await_start(&self) -> Result<UnixStream, i32> {
        use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
        let harmless = [
            SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
        ];
        let decisive = |event| match event {
            Event::Start(starter) => Some(Ok(starter)),
            Event::Pass(Control::Signal(signal) | Control::SignalAll(signal)) => {
                (!harmless.contains(&signal)).then_some(Err(signal))
            }
            Event::Pass(Control::Resize(_)) => None,
        };
        self.events
            .lock()
            .iter()
            .find_map(decisive)
            .unwrap_or(Err(libc::SIGKILL))
    }
}

fn take_orders(listener: &UnixListener, events: &Sender<Event>) {
    for command in listener.incoming().flatten() {
        let _ = match receive(&command) {
            Ok(Order::Start) => events.send(Event::Start(command)),
            Ok(Order::Pass(control)) => events.send(Event::Pass(control)),
            Err(_) => continue,
        };
    }
}

/// The proxy's hold on the VM's process. When the link closes, that wipes, or in a pod removes the container.
struct Monitor {
    link: UnixStream,
    has_ended: Cell<bool>,
}

impl Monitor {
    fn new(link: UnixStream) -> Self {
        let has_ended = Cell::new(false);
        Self { link, has_ended }
    }

    /// Returns when the container is made, or else when the process is gone.
    fn hear(&self) -> Option<Ending> {
        let silent = || Ending::Failed("the VM's process has ended without a word".into());
        let ending = receive(&self.link).unwrap_or_else(|_| Some(silent()))?;
        self.has_ended.set(true);
        let _ = io::copy(&mut &self.link, &mut io::sink());
        Some(ending)
    }

    fn boot(&self) -> Result<()> {
        let _ = send(
            &self.link,
            &rustix::system::uname().nodename().to_string_lossy(),
        );
        self.hear()
            .map_or(Ok(()), |ending| Err(Error::Failed(ending.to_string())))
    }

    /// Returns when the container has no VM any more: how it ended, unless that is known.
    fn stop(self) -> Option<Ending> {
        if self.has_ended.get() {
            return None;
        }
        let _ = self.link.shutdown(Shutdown::Write);
        self.hear()
    }
}
