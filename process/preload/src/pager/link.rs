//! The pager's connection to the server behind `--api-sock`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;

use process::launch::LinkAddress;
use process::launch::link::BYTES;
use process::launch::tasks::{News, Task};
use rustix::io::{self, Errno};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::report;

/// It never blocks. A message that is lost is missed by the server, which says so.
pub struct Link(OwnedFd);

impl Link {
    /// A process that cannot connect is found by the server all the same, and named.
    pub fn connect(address: &LinkAddress) -> Option<Self> {
        let connect = |name: Result<SocketAddrUnix, Errno>| {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let socket = net::socket_with(family, kind, SocketFlags::NONBLOCK, None).ok()?;
            net::connect(&socket, &name.ok()?).ok().map(|()| socket)
        };
        let is_the_server = |socket: &OwnedFd| {
            socket_peercred(socket).is_ok_and(|peer| peer.uid.as_raw() == address.user)
        };
        let name = address.path.as_os_str().as_bytes();
        let socket = connect(SocketAddrUnix::new(&address.path))
            .or_else(|| connect(SocketAddrUnix::new_abstract_name(name)).filter(is_the_server))?;
        io::write(&socket, &address.password.to_ne_bytes()).ok()?;
        report::LINK.store(socket.as_raw_fd(), SeqCst);
        Some(Self(socket))
    }

    /// The next task and its serial number, or `None` if the server has gone.
    pub fn receive(&self) -> Option<(u64, Task)> {
        let mut bytes = [0; BYTES];
        (io::read(&self.0, &mut bytes) == Ok(BYTES)).then(|| Task::from_bytes(&bytes))
    }

    pub fn send(&self, news: &News) {
        let _ = io::write(&self.0, &news.to_bytes());
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        report::LINK.store(-1, SeqCst);
    }
}
