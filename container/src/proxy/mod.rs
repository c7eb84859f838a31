//! The process that the engine takes for the container.

pub(crate) mod session;
pub(crate) mod terminal;

use std::cell::Cell;
use std::fs::{self, File};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use container_protocol::{Answer, Control, receive, send};
use lab::Image;
use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::config::{HOST_NETWORK, Plan};
use crate::error::{During, Error, Result, refuse};
use crate::store::{Folder, PROXY_LOCK, PROXY_SOCKET, STARTED};
use crate::{monitor, sys};
use session::Session;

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
    folder: &'a Folder,
    /// A pod's sandbox has none.
    monitor: Option<Monitor>,
    events: Arc<Mutex<Receiver<Event>>>,
    _lock: File,
}

/// The whole life of the process. It tells `creator` whether it is ready. All signals are blocked.
pub(crate) fn run(
    plan: &Plan,
    image: Option<&Image>,
    folder: &Folder,
    terminal: Option<OwnedFd>,
    creator: UnixStream,
) -> u8 {
    let mut creator = Some(creator);
    let proxy = Proxy::new(plan, image, folder, terminal, &mut creator);
    tell(creator.take(), &proxy);
    proxy.map_or(FAILED, Proxy::serve)
}

/// Sends an [`Answer`] to one who may have stopped waiting.
pub(crate) fn tell<T>(asker: Option<UnixStream>, result: &Result<T>) {
    let answer: Answer<()> = result.as_ref().map(drop).map_err(Error::to_string);
    asker.iter().for_each(|asker| _ = send(asker, &answer));
}

/// Waits for an [`Answer`] from `process`.
pub(crate) fn hear(link: &UnixStream, process: &str) -> Result<()> {
    let answer =
        receive(link).unwrap_or_else(|_| Err(format!("{process} has ended without a word")));
    answer.map_err(Error::Failed)
}

impl<'a> Proxy<'a> {
    fn new(
        plan: &'a Plan,
        image: Option<&Image>,
        folder: &'a Folder,
        terminal: Option<OwnedFd>,
        creator: &mut Option<UnixStream>,
    ) -> Result<Self> {
        terminal::start_session(terminal).during("start a session")?;
        // The engine must be able to unmount the bundle.
        rustix::process::chdir("/").during("leave the bundle")?;
        enter_namespaces(plan)?;
        let monitor = image
            .map(|image| Monitor::start(plan, image, folder, creator))
            .transpose()?;
        let lock = folder.hold(PROXY_LOCK)?;

        let (sender, events) = channel();
        let listener =
            UnixListener::bind(folder.file(PROXY_SOCKET)).during("listen for commands")?;
        let for_orders = sender.clone();
        thread::Builder::new()
            .spawn(move || take_orders(&listener, &for_orders))
            .during("start a thread")?;
        let pass_on = move |control| _ = sender.send(Event::Pass(control));
        session::watch_signals(plan.process.terminal.is_some(), pass_on)?;
        Ok(Self {
            plan,
            folder,
            monitor,
            events: Arc::new(events.into()),
            _lock: lock,
        })
    }

    fn serve(self) -> u8 {
        let status = self.run_container();
        let ended = self.monitor.map_or(Ok(()), Monitor::stop);
        if let Err(error) = &ended {
            tracing::error!("{error}");
        }
        let status = match ended {
            Ok(()) => status.unwrap_or(KILLED),
            Err(error) if error.to_string() == monitor::WIPED => KILLED,
            Err(_) => FAILED,
        };
        // The lock lasts as long as the process, so that "stopped" is never said early.
        std::process::exit(status.into())
    }

    /// Returns the exit status, unless the VM has ended first.
    fn run_container(&self) -> Option<u8> {
        let starter = match self.await_start() {
            Ok(starter) => starter,
            Err(signal) => return u8::try_from(128 + signal).ok(),
        };
        let mark = || fs::write(self.folder.file(STARTED), "").during("save the state");
        let Some(monitor) = &self.monitor else {
            tell(Some(starter), &mark());
            while self.await_start().is_ok() {}
            return Some(0);
        };
        let session = monitor
            .boot()
            .and_then(|()| Session::start(self.folder, &self.plan.process));
        let session = session.and_then(|session| mark().map(|()| session));
        tell(Some(starter), &session);
        let Ok(session) = session else {
            return Some(FAILED);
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

/// The engine and its hooks find the container's network through this process.
fn enter_namespaces(plan: &Plan) -> Result<()> {
    let identity = |path: &Path| {
        fs::metadata(path)
            .map(|about| (about.dev(), about.ino()))
            .ok()
    };
    if plan
        .network
        .as_deref()
        .is_some_and(|path| identity(path) == identity("/proc/self/ns/net".as_ref()))
    {
        return refuse(HOST_NETWORK);
    }
    for (path, kind) in [
        (&plan.network, CloneFlags::CLONE_NEWNET),
        (&plan.uts, CloneFlags::CLONE_NEWUTS),
    ] {
        match path {
            Some(path) => File::open(path)
                .and_then(|namespace| Ok(setns(namespace, kind)?))
                .during(format_args!("join the namespace {path:?}"))?,
            None => unshare(kind).during("make a namespace, which needs root")?,
        }
    }
    // A copy, so that a name of its own changes no other container's.
    let name = &plan.container.hostname;
    if !name.is_empty() {
        unshare(CloneFlags::CLONE_NEWUTS).during("make a namespace")?;
        rustix::system::sethostname(name.as_bytes())
            .during(format_args!("set the host name {name:?}"))?;
    }
    Ok(())
}

/// The proxy's hold on the VM's process, which wipes when the link closes.
struct Monitor {
    pid: Pid,
    link: UnixStream,
    has_failed: Cell<bool>,
}

impl Monitor {
    fn start(
        plan: &Plan,
        image: &Image,
        folder: &Folder,
        creator: &mut Option<UnixStream>,
    ) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().during("make a socket")?;
        let child = move || monitor::run(plan, image, folder, theirs);
        let (pid, (link, kept)) =
            sys::fork((ours, creator.take()), child).during("start the VM's process")?;
        *creator = kept;
        let monitor = Self {
            pid,
            link,
            has_failed: Cell::new(false),
        };
        monitor.hear().map(|()| monitor)
    }

    fn hear(&self) -> Result<()> {
        hear(&self.link, "the VM's process").inspect_err(|_| {
            self.has_failed.set(true);
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        })
    }

    fn boot(&self) -> Result<()> {
        let _ = send(&self.link, &());
        self.hear()
    }

    /// Returns when the VM has been wiped and its process is gone.
    fn stop(self) -> Result<()> {
        if self.has_failed.get() {
            return Ok(());
        }
        let _ = self.link.shutdown(Shutdown::Write);
        self.hear()
            .inspect(|()| _ = waitpid(Some(self.pid), WaitOptions::empty()))
    }
}
