//! The host's side of a network device.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use mmds::Endpoint;
use rustix::fs::{OFlags, fcntl_setfl};

use super::HEADER;
use crate::sys::tap;

/// Why a tap cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TapError {
    /// The name cannot be an interface's.
    #[error("tap {0:?}: a name has 1 to 15 bytes, and no space, '/', ':' or '%'")]
    Name(String),
    /// `/dev/net/tun` cannot be opened.
    #[error(
        "cannot open /dev/net/tun: {0}. Fix it: sudo modprobe tun && sudo chmod 666 /dev/net/tun"
    )]
    NoDriver(io::Error),
    /// The tap is missing or somebody else's.
    #[error(
        "tap {0} does not exist, or is not yours. \
         Make it: sudo ip tuntap add {0} mode tap user \"$USER\" && sudo ip link set {0} up"
    )]
    NotOurs(String),
    /// Another process has it open.
    #[error("tap {0} is in use by another process")]
    InUse(String),
    /// The interface is of another kind, or the kernel refused for some other reason.
    #[error("{0} cannot be used as a single-queue tap: {1}")]
    Refused(String, io::Error),
}

/// Where Ethernet frames go and come from, one for each write or read.
pub struct Tap {
    pub(super) file: File,
    /// Each frame comes behind its `virtio_net_hdr`, so offloads can pass through.
    pub(super) has_headers: bool,
    /// Each frame comes behind its length instead.
    pub(super) is_stream: bool,
    pub(super) mmds: Option<Box<Endpoint>>,
}

impl Tap {
    /// Attaches to the tap `name`. With `CAP_NET_ADMIN`, one that does not exist is made, and
    /// lasts until it is dropped.
    pub fn open(name: &str) -> Result<Self, TapError> {
        Self::check_name(name)?;
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        let tun = tun.map_err(TapError::NoDriver)?;
        let tap = tap::attach(&tun, name, HEADER).and_then(|()| Self::with_headers(tun.into()));
        tap.map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => TapError::NotOurs(name.into()),
            Some(libc::EBUSY) => TapError::InUse(name.into()),
            _ => TapError::Refused(name.into(), error),
        })
    }

    /// Uses a tap that is already attached, or a datagram socket, for bare frames.
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        Ok(Self {
            file: fd.into(),
            has_headers: false,
            is_stream: false,
            mmds: None,
        })
    }

    /// The same, where a 12-byte `virtio_net_hdr` precedes each frame. The device then offers
    /// checksum and segmentation offloads.
    pub fn with_headers(fd: OwnedFd) -> io::Result<Self> {
        let mut tap = Self::from_fd(fd)?;
        tap.has_headers = true;
        Ok(tap)
    }

    /// Uses a socket to passt, where each frame is behind its length, as four big-endian bytes. IPv4
    /// frames for the host's loopback are dropped.
    pub fn from_stream(socket: UnixStream) -> io::Result<Self> {
        let mut tap = Self::from_fd(socket.into())?;
        tap.is_stream = true;
        Ok(tap)
    }

    /// Has `endpoint` take the frames for its address, which then do not reach the host. Its store
    /// must be in the guest's memory.
    pub fn with_mmds(mut self, endpoint: Endpoint) -> Self {
        self.mmds = Some(Box::new(endpoint));
        self
    }

    /// Tells the host which unfinished frames the guest takes. If the host does not listen, those
    /// that the guest cannot take are dropped on arrival.
    pub(super) fn set_offloads(&self, flags: libc::c_uint) {
        tap::set_offloads(&self.file, flags);
    }

    /// Checks that `name` can be an interface's.
    pub fn check_name(name: &str) -> Result<(), TapError> {
        let is_bad = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
        if (1..libc::IFNAMSIZ).contains(&name.len()) && !name.contains(is_bad) {
            Ok(())
        } else {
            Err(TapError::Name(name.into()))
        }
    }
}
