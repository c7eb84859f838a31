//! Asks the key module for its device over generic netlink, for a process that has no path to it.
//! `host/module/cryptvmm_key.h` has the protocol.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};

use super::own;

const FAMILY: &[u8] = b"cryptvmm_key\0";
const OPEN: u8 = 1;
const DESCRIPTOR: u16 = 1;

// From `linux/netlink.h` and `linux/genetlink.h`.
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
const GENL_ID_CTRL: u16 = 16;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;
const NLMSG_HDRLEN: usize = 16;
const GENL_HDRLEN: usize = 4;
const NLA_HDRLEN: usize = 4;

/// A connection to a key module that is loaded.
pub(super) struct Family {
    socket: OwnedFd,
    id: u16,
}

impl Family {
    pub(super) fn find() -> io::Result<Self> {
        let (kind, protocol) = (SocketType::RAW, Some(netlink::GENERIC));
        let socket =
            net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
        let id = GENL_ID_CTRL;
        let controller = Self { socket, id };
        let name = (CTRL_ATTR_FAMILY_NAME, FAMILY);
        let id = controller.ask(CTRL_CMD_GETFAMILY, name, CTRL_ATTR_FAMILY_ID)?;
        Ok(Self {
            id: u16::from_ne_bytes(id),
            ..controller
        })
    }

    /// The module gives its device to whoever can open `/dev/kvm`.
    pub(super) fn open_device(&self) -> io::Result<File> {
        let kvm = File::options().read(true).write(true).open("/dev/kvm")?;
        let proof = kvm.as_raw_fd().to_ne_bytes();
        let device = self.ask(OPEN, (DESCRIPTOR, &proof), DESCRIPTOR)?;
        // SAFETY: the module has just made this descriptor for the caller.
        unsafe { own(i32::from_ne_bytes(device)) }
    }

    /// Sends a command with one attribute, and returns the reply's attribute of the `wanted` type.
    fn ask<const N: usize>(
        &self,
        command: u8,
        (kind, value): (u16, &[u8]),
        wanted: u16,
    ) -> io::Result<[u8; N]> {
        let attribute_len = u16::try_from(NLA_HDRLEN + value.len()).map_err(io::Error::other)?;
        let len = NLMSG_HDRLEN + GENL_HDRLEN + NLA_HDRLEN + value.len();
        let request = [
            &u32::try_from(len).map_err(io::Error::other)?.to_ne_bytes()[..],
            &self.id.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            // The sequence number and the port.
            &[0; 8],
            &[command, 1, 0, 0],
            &attribute_len.to_ne_bytes(),
            &kind.to_ne_bytes(),
            value,
        ];
        retry_on_intr(|| rustix::io::write(&self.socket, &request.concat()))?;
        let mut reply = [0; 1024];
        let len = retry_on_intr(|| rustix::io::read(&self.socket, &mut reply))?;
        attribute_of(&reply[..len], wanted).unwrap_or_else(|| Err(Errno::BADMSG.into()))
    }
}

/// `None` if the reply is malformed, or lacks the attribute.
fn attribute_of<const N: usize>(reply: &[u8], wanted: u16) -> Option<io::Result<[u8; N]>> {
    let word = |at: usize| Some(u16::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    if word(4)? == NLMSG_ERROR {
        let code = i32::from_ne_bytes(*reply.get(NLMSG_HDRLEN..)?.first_chunk()?);
        return Some(Err(io::Error::from_raw_os_error(code.wrapping_neg())));
    }
    let mut at = NLMSG_HDRLEN + GENL_HDRLEN;
    while word(at + 2)? != wanted {
        at += usize::from(word(at)?).max(NLA_HDRLEN).next_multiple_of(4);
    }
    Some(Ok(*reply.get(at + NLA_HDRLEN..)?.first_chunk()?))
}
