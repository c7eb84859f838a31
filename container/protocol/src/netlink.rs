//! Requests to the kernel's routing socket, as rtnetlink(7) describes them.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const DUMP: u16 = 0x300;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const SET_LINK: u16 = 19;
const LINK_NAME: u16 = 3;
const LINK_MTU: u16 = 4;
const UP: u32 = 1;

/// The flags of a request that makes something which must not exist yet.
pub const CREATE: u16 = 0x600;

/// A routing socket in the caller's network namespace.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens one.
    pub fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(net::socket_with(
            family,
            SocketType::RAW,
            flags,
            None,
        )?))
    }

    /// Makes a change, and waits for the kernel's answer.
    pub fn change(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        self.ask(kind, flags | ACK, body).map(drop)
    }

    /// The body of each object of a kind whose fixed part has `len` bytes.
    pub fn dump(&self, kind: u16, len: usize) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = self.ask(kind, DUMP, &vec![0; len])?;
        bodies.retain(|body| body.len() >= len);
        Ok(bodies)
    }

    /// Renames an interface that is down.
    pub fn rename(&self, index: u32, name: &str) -> io::Result<()> {
        let name = attribute(LINK_NAME, &[name.as_bytes(), &[0]].concat());
        self.change(SET_LINK, 0, &[link(index, 0), name].concat())
    }

    /// Brings an interface up.
    pub fn bring_up(&self, index: u32, mtu: u32) -> io::Result<()> {
        let mtu = attribute(LINK_MTU, &mtu.to_ne_bytes());
        self.change(SET_LINK, 0, &[link(index, UP), mtu].concat())
    }

    fn ask(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let len = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?;
        let (kind, flags) = (kind.to_ne_bytes(), (flags | REQUEST).to_ne_bytes());
        let request = [&len.to_ne_bytes()[..], &kind, &flags, &[0; 8], body].concat();
        net::send(&self.0, &request, SendFlags::empty())?;

        let (mut bodies, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let (len, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..len];
            while let Some(len) = word(rest, 0).map(|len| len as usize) {
                let body = rest.get(HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
                if let ERROR | DONE = u16::from_ne_bytes([rest[4], rest[5]]) {
                    return match word(body, 0).unwrap_or(0).cast_signed() {
                        0 => Ok(bodies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                bodies.push(body.to_vec());
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// A `struct ifinfomsg` that sets `flags`.
fn link(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// The 32 bits at `offset`.
pub fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// One attribute, padded. Its value must be shorter than 64 KiB.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + value.len()).expect("an attribute is short");
    let mut bytes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The kind and value of each attribute in `bytes`.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        // The two highest bits are flags.
        Some((u16::from_ne_bytes([c, d]) & 0x3fff, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_come_back_and_a_cut_list_ends_early() {
        let mut rng = fastrand::Rng::with_seed(17);
        for _ in 0..200 {
            let one = |_| (rng.u16(..0x4000), vec![rng.u8(..); rng.usize(..9)]);
            let all: Vec<_> = (0..5).map(one).collect();
            let bytes: Vec<_> = all.iter().flat_map(|(k, v)| attribute(*k, v)).collect();
            let read = |bytes| Vec::from_iter(attributes(bytes).map(|(k, v)| (k, v.to_vec())));
            assert_eq!(read(&bytes), all);
            assert!(all.starts_with(&read(&bytes[..rng.usize(..bytes.len())])));
        }
    }

    #[test]
    fn the_kernel_lists_loopback_and_its_refusal_is_an_error() {
        let netlink = Netlink::open().unwrap();
        let links = netlink.dump(18, 16).unwrap();
        assert!(attributes(&links[0][16..]).any(|found| found == (LINK_NAME, b"lo\0")));
        assert!(netlink.change(18, 0, &link(0x7fff_fff0, 0)).is_err());
    }
}
