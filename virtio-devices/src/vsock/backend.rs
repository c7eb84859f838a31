//! The host's side of the socket device: Unix sockets, none of which ever blocks.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The listener's number in events. Connections have the others.
pub(super) const LISTENER: u64 = 0;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Why a socket device cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum VsockError {
    /// The guest's address is a reserved one.
    #[error("vsock: a guest cannot have the CID {0}, which is reserved. Use 3 to 4294967294.")]
    Cid(u32),
    /// The host refused.
    #[error("vsock: {0}")]
    Io(#[from] io::Error),
}

/// Checks that a guest can have the address `cid` (5.10.4).
pub fn check_cid(cid: u32) -> Result<(), VsockError> {
    match cid {
        0..=2 | u32::MAX => Err(VsockError::Cid(cid)),
        _ => Ok(()),
    }
}

pub(super) struct Host {
    listener: UnixListener,
    path: PathBuf,
    /// Edge-triggered, so a socket that must wait for the guest does not keep the worker awake.
    pub(super) epoll: OwnedFd,
}

impl Host {
    pub(super) fn new(listener: UnixListener, path: &Path) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), flags)?;
        Ok(Self {
            listener,
            path: path.into(),
            epoll,
        })
    }

    pub(super) fn accept(&self) -> Result<OwnedFd, Errno> {
        net::accept_with(&self.listener, FLAGS)
    }

    /// Fails with `AGAIN` if the program there has too many connections waiting.
    pub(super) fn dial(&self, port: u32) -> Result<OwnedFd, Errno> {
        let mut path = self.path.clone().into_os_string();
        path.push(format!("_{port}"));
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    /// Reports changes of `socket` under the number `id`, until it is closed.
    pub(super) fn watch(&self, socket: &OwnedFd, id: u64) -> Result<(), Errno> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(id), flags)
    }

    /// Some of the changes since the last call.
    pub(super) fn events(&self) -> Result<Vec<(u64, EventFlags)>, Errno> {
        retry_on_intr(|| {
            let mut room = [MaybeUninit::uninit(); 64];
            let (events, _) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()))?;
            Ok(events.iter().map(|e| (e.data.u64(), e.flags)).collect())
        })
    }
}
