//! Requests to the kernel's routing socket.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{
    DecodeError, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, parse_i32,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// A routing socket in the caller's network namespace.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens one.
    pub fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = net::socket_with(family, SocketType::RAW, flags, None)?;
        Ok(Self(socket))
    }

    /// Makes a change, and waits for the kernel's answer.
    pub fn change(&self, kind: u16, flags: u16, message: &impl Emitable) -> io::Result<()> {
        self.change_with(kind, flags, &bytes_of(message))
    }

    pub(crate) fn change_with(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        self.ask(kind, flags | NLM_F_ACK, body, |_| Ok(()))
            .map(drop)
    }

    /// All objects of a kind, which `parse` reads. `header` is what the request must have.
    pub fn dump<T>(
        &self,
        kind: u16,
        header: &impl Emitable,
        parse: impl Fn(&[u8]) -> Result<T, DecodeError>,
    ) -> io::Result<Vec<T>> {
        self.ask(kind, NLM_F_DUMP, &bytes_of(header), parse)
    }

    /// Renames an interface that is down.
    pub fn rename(&self, index: u32, name: &str) -> io::Result<()> {
        self.set_link(
            index,
            LinkFlags::empty(),
            LinkAttribute::IfName(name.into()),
        )
    }

    /// Brings an interface up.
    pub fn bring_up(&self, index: u32, mtu: u32) -> io::Result<()> {
        self.set_link(index, LinkFlags::Up, LinkAttribute::Mtu(mtu))
    }

    fn set_link(&self, index: u32, flags: LinkFlags, attribute: LinkAttribute) -> io::Result<()> {
        let mut link = LinkMessage::default();
        (link.header.index, link.header.flags) = (index, flags);
        (link.header.change_mask, link.attributes) = (flags, vec![attribute]);
        self.change(libc::RTM_SETLINK, 0, &link)
    }

    fn ask<T>(
        &self,
        kind: u16,
        flags: u16,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Result<T, DecodeError>,
    ) -> io::Result<Vec<T>> {
        let mut header = NetlinkHeader::default();
        (header.message_type, header.flags) = (kind, flags | NLM_F_REQUEST);
        let len = header.buffer_len() + body.len();
        header.length = len.try_into().map_err(io::Error::other)?;
        let request = [&bytes_of(&header), body].concat();
        net::send(&self.0, &request, SendFlags::empty())?;

        let (mut all, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let (len, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..len];
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if let NLMSG_ERROR | NLMSG_DONE = reply.message_type() {
                    return match reply.payload().get(..4).map(parse_i32) {
                        Some(Ok(code @ ..0)) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(all),
                    };
                }
                all.push(parse(reply.payload()).map_err(io::Error::other)?);
                let next = (reply.length() as usize).next_multiple_of(4);
                rest = rest.get(next..).unwrap_or_default();
            }
        }
    }
}

/// `message`, as the kernel takes it.
pub(crate) fn bytes_of(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::link::LinkHeader;

    use super::*;

    #[test]
    fn the_kernel_lists_loopback_and_its_refusal_is_an_error() {
        let (netlink, mut header) = (Netlink::open().unwrap(), LinkHeader::default());
        let links = netlink.dump(libc::RTM_GETLINK, &header, LinkHeader::parse);
        assert!(links.unwrap()[0].flags.contains(LinkFlags::Loopback));
        header.index = 0x7fff_fff0;
        let refusal = netlink.change(libc::RTM_GETLINK, 0, &header).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::ENODEV));
    }
}
