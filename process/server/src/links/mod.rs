//! The connections to the pagers.

mod asking;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::{ClearRange, Stats};
use parking_lot::{Condvar, Mutex};
use process::launch::LinkAddress;
use process::launch::link::{Answer, Failure, MAX_BYTES, Message, Task};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use rustix::process::{Resource, geteuid, getrlimit, setrlimit};
use tempfile::TempDir;

/// How long a pager may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// How often a process that has not answered is looked at.
pub(crate) const GLANCE: Duration = Duration::from_millis(20);

/// Why a process did not do its task.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Miss {
    #[error("is stopped")]
    Stopped,
    #[error("does not answer")]
    Silent,
    #[error("runs without the library")]
    NoPager,
    #[error("has no link to the server: one of them may have run out of descriptors")]
    NoLink,
    #[error("has pages that the kernel has pinned")]
    Pinned,
    #[error("failed: {0}")]
    Failed(Failure),
}

pub(crate) type Outcome = Result<Answer, Miss>;

/// Descriptors that are left for the API and for `/proc`.
const SPARE_DESCRIPTORS: u64 = 32;
const MAX_COMPLAINTS: usize = 16;
/// The key of both listeners. Those of links start after it.
const LISTENER: u64 = 0;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct Links {
    pub(crate) address: LinkAddress,
    /// Where there can be none, there is only the abstract name.
    folder: Option<TempDir>,
    listeners: Vec<OwnedFd>,
    epoll: OwnedFd,
    most: usize,
    key_page: OwnedFd,
    state: Mutex<State>,
    has_news: Condvar,
}

#[derive(Default)]
struct State {
    links: HashMap<u64, Link>,
    /// The links that have not said the password yet.
    strangers: BTreeSet<u64>,
    /// Each process's latest link. An `exec` brings a new one.
    latest: HashMap<u32, u64>,
    last_key: u64,
    last_serial: u64,
    /// For each task that is awaited, the answers that have not been taken.
    answers: HashMap<u64, Vec<(u32, Outcome)>>,
    complaints: VecDeque<String>,
    clear_pages: ClearRange,
    /// Whether a program that starts now must wait for an unlock.
    is_holding: bool,
    /// The key module's device, which goes with each [`Task::Unlock`].
    device: Option<OwnedFd>,
}

struct Link {
    socket: OwnedFd,
    process: u32,
    stats: Stats,
}

impl Link {
    /// A task that does not fit is not answered, and so missed.
    fn send(&self, serial: u64, task: Task, file: Option<&OwnedFd>) {
        let files = Vec::from_iter(file.map(OwnedFd::as_fd));
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extras = SendAncillaryBuffer::new(&mut room);
        if file.is_some() {
            extras.push(SendAncillaryMessage::ScmRights(&files));
        }
        if let Some(bytes) = Message::Task(serial, task).encode(&mut [0; MAX_BYTES]) {
            let bytes = [IoSlice::new(bytes)];
            let _ = net::sendmsg(&self.socket, &bytes, &mut extras, SendFlags::NOSIGNAL);
        }
    }
}

fn watch(epoll: &OwnedFd, socket: &OwnedFd, key: u64) -> Result<(), Errno> {
    let key = epoll::EventData::new_u64(key);
    epoll::add(epoll, socket, key, epoll::EventFlags::IN)
}

fn listen(name: &SocketAddrUnix, epoll: &OwnedFd) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    net::bind(&socket, name)?;
    net::listen(&socket, i32::MAX)?;
    watch(epoll, &socket, LISTENER)?;
    Ok(socket)
}

impl Links {
    /// Listens, on a thread of its own. Each new pager is resized to `clear_pages`.
    pub(crate) fn start(clear_pages: ClearRange, key_page: OwnedFd) -> io::Result<Arc<Self>> {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        setrlimit(Resource::Nofile, limit)?;
        let descriptors = limit.maximum.unwrap_or(u64::MAX);
        let most = descriptors.saturating_sub(SPARE_DESCRIPTORS);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let in_a_folder = || -> io::Result<_> {
            let folder = tempfile::Builder::new().prefix("cryptvmm-exec").tempdir()?;
            let path = std::path::absolute(folder.path().join("pagers"))?.into_os_string();
            Ok((
                vec![listen(&SocketAddrUnix::new(&path)?, &epoll)?],
                path,
                Some(folder),
            ))
        };
        let nowhere = format!("/dev/null/cryptvmm-exec{:x}", getrandom::u64()?);
        let (mut listeners, path, folder) =
            in_a_folder().unwrap_or((Vec::new(), nowhere.into(), None));
        listeners.push(listen(
            &SocketAddrUnix::new_abstract_name(path.as_bytes())?,
            &epoll,
        )?);
        let links = Arc::new(Self {
            address: LinkAddress {
                path,
                user: geteuid().as_raw(),
                password: getrandom::u64()?,
            },
            folder,
            listeners,
            key_page,
            epoll,
            most: most.try_into().unwrap_or(usize::MAX),
            state: Mutex::new(State {
                clear_pages,
                ..State::default()
            }),
            has_news: Condvar::new(),
        });
        let theirs = links.clone();
        std::thread::Builder::new()
            .name("links".into())
            .spawn(move || {
                loop {
                    let _ = poll(&mut [PollFd::new(&theirs.epoll, PollFlags::IN)], None);
                    if theirs.take_in(&mut theirs.state.lock()).is_err() {
                        // The API's clients have the last descriptors.
                        std::thread::sleep(GLANCE);
                    }
                }
            })?;
        Ok(links)
    }

    pub(crate) fn remove_socket(&self) {
        drop(self.folder.as_ref().map(std::fs::remove_dir_all));
    }

    /// Handles all that has arrived.
    fn take_in(&self, state: &mut State) -> Result<(), Errno> {
        let mut events = Vec::with_capacity(state.links.len() + self.listeners.len());
        let no_time = Timespec::default();
        epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&no_time))?;
        for event in events {
            self.read(state, event.data.u64());
        }
        self.has_news.notify_all();
        for listener in &self.listeners {
            // Bounded, since strangers may keep coming.
            for _ in 0..self.most.max(1) {
                match net::accept_with(listener, FLAGS) {
                    Ok(socket) => self.admit(state, socket)?,
                    Err(Errno::AGAIN) => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn admit(&self, state: &mut State, socket: OwnedFd) -> Result<(), Errno> {
        if state.links.len() >= self.most {
            let Some(oldest) = state.strangers.pop_first() else {
                return Ok(());
            };
            state.links.remove(&oldest);
        }
        state.last_key += 1;
        let (key, stats) = (state.last_key, Stats::default());
        let process = socket_peercred(&socket)?.pid.as_raw_pid().cast_unsigned();
        watch(&self.epoll, &socket, key)?;
        let link = Link {
            socket,
            process,
            stats,
        };
        state.links.insert(key, link);
        state.strangers.insert(key);
        self.read(state, key);
        Ok(())
    }

    fn read(&self, state: &mut State, key: u64) {
        let mut bytes = [0; MAX_BYTES];
        while let Some(link) = state.links.get_mut(&key) {
            let message = match rustix::io::read(&link.socket, &mut bytes) {
                Err(Errno::AGAIN) => return,
                // It has ended with a task unread, and its last words are still to come.
                Err(Errno::CONNRESET) => continue,
                Ok(len @ 1..) => Message::decode(&bytes[..len]),
                _ => return state.remove(key),
            };
            if !state.strangers.remove(&key) {
                state.note(key, message);
            } else if let Some(Message::Greeting {
                password,
                wants_key_page,
            }) = message
                && password == self.address.password
            {
                if wants_key_page {
                    // Either task does nothing if the pager has stopped waiting.
                    let task = if state.is_holding {
                        Task::Hold
                    } else {
                        Task::Status
                    };
                    link.send(0, task, Some(&self.key_page));
                }
                link.send(0, Task::Resize(state.clear_pages), None);
                state.latest.insert(link.process, key);
            } else {
                state.remove(key);
            }
        }
    }

    /// The processes that have a link.
    pub(crate) fn processes(&self) -> HashSet<u32> {
        let mut state = self.state.lock();
        let _ = self.take_in(&mut state);
        state.latest.keys().copied().collect()
    }

    /// The counters in the last reply of a process's pager.
    pub(crate) fn stats_of(&self, process: u32) -> Option<Stats> {
        let state = self.state.lock();
        Some(state.links.get(state.latest.get(&process)?)?.stats)
    }

    /// It tells a process's pager from the one that it had before an `exec`.
    pub(crate) fn key_of(&self, process: u32) -> Option<u64> {
        self.state.lock().latest.get(&process).copied()
    }

    /// Sends `device` with each [`Task::Unlock`], until the result is dropped.
    pub(crate) fn lend_with_unlocks(&self, device: Option<OwnedFd>) -> impl Drop {
        struct Lent<'links>(&'links Links);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                self.0.state.lock().device = None;
            }
        }
        self.state.lock().device = device;
        Lent(self)
    }

    /// While this is on, a program that starts waits for an unlock before it runs.
    pub(crate) fn hold_newcomers(&self, is_holding: bool) {
        self.state.lock().is_holding = is_holding;
    }

    pub(crate) fn complain(&self, line: String) {
        let mut state = self.state.lock();
        if state.complaints.back() != Some(&line) {
            state.complain(line);
        }
    }

    pub(crate) fn complaints(&self) -> Vec<String> {
        self.state.lock().complaints.clone().into()
    }

    pub(crate) fn clear_pages(&self) -> ClearRange {
        self.state.lock().clear_pages
    }

    /// Sets the size for new pagers, and returns the old one.
    pub(crate) fn set_clear_pages(&self, pages: ClearRange) -> ClearRange {
        std::mem::replace(&mut self.state.lock().clear_pages, pages)
    }

    /// Gives every pager a task, which one that is stopped finds later.
    pub(crate) fn tell_all(&self, task: Task) {
        let state = self.state.lock();
        for key in state.latest.values() {
            state.links[key].send(0, task, None);
        }
    }
}

impl State {
    fn remove(&mut self, key: u64) {
        self.strangers.remove(&key);
        if let Some(link) = self.links.remove(&key)
            && self.latest.get(&link.process) == Some(&key)
        {
            self.latest.remove(&link.process);
        }
    }

    fn complain(&mut self, line: String) {
        self.complaints.push_back(line);
        self.complaints
            .drain(..self.complaints.len().saturating_sub(MAX_COMPLAINTS));
    }

    fn note(&mut self, key: u64, message: Option<Message>) {
        let Some(link) = self.links.get_mut(&key) else {
            return;
        };
        let (serial, outcome) = match message {
            Some(Message::Answer(serial, Err(Failure::Pinned))) => (serial, Err(Miss::Pinned)),
            Some(Message::Answer(serial, result)) => (serial, result.map_err(Miss::Failed)),
            Some(Message::Complaint(line)) => return self.complain(line.trim_end().into()),
            _ => return,
        };
        if let Ok(Answer::Stats(stats)) = outcome {
            link.stats = stats;
        }
        if let Some(answers) = self.answers.get_mut(&serial) {
            answers.push((link.process, outcome));
        }
    }
}
