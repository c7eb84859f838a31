//! Asks the key module for its device over generic netlink, for a process that has no path to it.
//! `host/module/cryptvmm_key.h` has the protocol.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};

use super::own;

const FAMILY: &[u8] = b"cryptvmm_key\0";
const OPEN: u8 = 1;
const DESCRIPTOR: u16 = 1;

// From `linux/genetlink.h`.
const GENL_ID_CTRL: u16 = 16;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;

static KVM: OnceLock<File> = OnceLock::new();

fn open_kvm() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/kvm")
}

/// Keeps `/dev/kvm` open, for a process that is about to lose access to the host's devices. With that
/// it can open the key module's device again after a lock.
pub fn keep_way_to_key_module() -> io::Result<()> {
    open_kvm().map(|kvm| _ = KVM.set(kvm))
}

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
        let kvm = KVM.get().map_or_else(open_kvm, File::try_clone)?;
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
        let (attribute, command) = (DefaultNla::new(kind, value.into()), [command, 1, 0, 0]);
        let mut header = NetlinkHeader::default();
        let (start, len) = (header.buffer_len(), command.len() + attribute.buffer_len());
        (header.message_type, header.flags) = (self.id, NLM_F_REQUEST);
        header.length = (start + len).try_into().map_err(io::Error::other)?;
        let mut request = vec![0; start + len];
        header.emit(&mut request);
        request[start..][..command.len()].copy_from_slice(&command);
        attribute.emit(&mut request[start + command.len()..]);
        retry_on_intr(|| rustix::io::write(&self.socket, &request))?;

        let mut reply = [0; 1024];
        let len = retry_on_intr(|| rustix::io::read(&self.socket, &mut reply))?;
        let reply = NetlinkBuffer::new_checked(&reply[..len]).map_err(io::Error::other)?;
        let (first, rest) = reply.payload().split_first_chunk().ok_or(Errno::BADMSG)?;
        if reply.message_type() == NLMSG_ERROR {
            let code = i32::from_ne_bytes(*first).wrapping_neg();
            return Err(io::Error::from_raw_os_error(code));
        }
        let found = NlasIterator::new(rest)
            .flatten()
            .find(|it| it.kind() == wanted);
        let value = found.and_then(|it| it.value().first_chunk().copied());
        Ok(value.ok_or(Errno::BADMSG)?)
    }
}
