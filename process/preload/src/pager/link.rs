//! The pager's connection to the server behind `--api-sock`.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use memory_backend::KeyPage;
use process::launch::LinkAddress;
use process::launch::link::{MAX_BYTES, Message, Task};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use super::report;
use super::state::IS_HELD;

/// Where the server offers the key of a lock.
pub static KEY_PAGE: OnceLock<KeyPage> = OnceLock::new();

/// Once it is made, it never blocks. A message that is lost is missed by the server, which says so.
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
        let name = address.path.as_bytes();
        let socket = connect(SocketAddrUnix::new(&address.path))
            .or_else(|| connect(SocketAddrUnix::new_abstract_name(name)).filter(is_the_server))?;
        let wants_key_page = KEY_PAGE.get().is_none();
        let link = Self(socket);
        link.send(&Message::Greeting {
            password: address.password,
            wants_key_page,
        })?;
        report::LINK.store(link.0.as_raw_fd(), SeqCst);
        if wants_key_page && let Some(page) = link.receive_key_page() {
            KEY_PAGE.get_or_init(|| page);
        }
        Some(link)
    }

    /// Now, for the program may soon allow no more descriptors.
    fn receive_key_page(&self) -> Option<KeyPage> {
        const PATIENCE: Timespec = Timespec {
            tv_sec: 10,
            tv_nsec: 0,
        };
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&PATIENCE)).ok()?;
        let (_, task, page) = self.receive()?;
        IS_HELD.store(task == Task::Hold, SeqCst);
        KeyPage::map(page?).ok()
    }

    /// The next task, after its serial number and before any descriptor that came with it. It is
    /// `None` if the server has gone.
    pub fn receive(&self) -> Option<(u64, Task, Option<OwnedFd>)> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extras = RecvAncillaryBuffer::new(&mut room);
        let mut bytes = [0; MAX_BYTES];
        let (parts, flags) = (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::empty());
        let received = net::recvmsg(&self.0, parts, &mut extras, flags).ok()?;
        let file = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match Message::decode(&bytes[..received.bytes])? {
            Message::Task(serial, task) => Some((serial, task, file)),
            _ => None,
        }
    }

    pub fn send(&self, message: &Message) -> Option<usize> {
        io::write(&self.0, message.encode(&mut [0; MAX_BYTES])?).ok()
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
