//! One packet: a `virtio_vsock_hdr`, and perhaps a payload (5.10.6).

use memory_backend::{Buffer, Memory};

use crate::chain::Chain;
use crate::fault::Fault;

pub(super) const HEADER: usize = 44;
pub(super) const MAX_PAYLOAD: usize = 64 << 10;
pub(super) const HOST_CID: u64 = 2;
const STREAM: u16 = 1;

pub(super) const REQUEST: u16 = 1;
pub(super) const RESPONSE: u16 = 2;
pub(super) const RESET: u16 = 3;
pub(super) const SHUTDOWN: u16 = 4;
pub(super) const DATA: u16 = 5;
pub(super) const CREDIT_UPDATE: u16 = 6;
pub(super) const CREDIT_REQUEST: u16 = 7;

// The flags of a shutdown: what its sender will do no more.
pub(super) const NO_RECEIVE: u32 = 1;
pub(super) const NO_SEND: u32 = 2;
pub(super) const CLOSED: u32 = NO_RECEIVE | NO_SEND;

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Header {
    pub(super) ports: Ports,
    pub(super) len: u32,
    pub(super) op: u16,
    pub(super) flags: u32,
    /// `buf_alloc`: the most bytes that may be on their way to the sender.
    pub(super) window: u32,
    /// `fwd_cnt`: the bytes that the sender has passed on.
    pub(super) forwarded: u32,
}

/// Takes in the guest's packet, unless it is not from `cid` to the host. Its payload follows the
/// header in the buffer. A packet that makes no sense has an `op` that is not defined.
pub(super) fn load<'memory>(
    memory: &'memory dyn Memory,
    chain: &mut Chain,
    cid: u64,
) -> Result<Option<(Header, Buffer<'memory>)>, Fault> {
    let len = chain.readable.len().min(HEADER + MAX_PAYLOAD);
    if len < HEADER {
        return Err(Fault::Driver("a vsock packet smaller than its header"));
    }
    let mut packet = memory.buffer(len)?;
    chain.readable.load(&mut packet, 0..len)?;
    let short = |at: usize| u16::from_le_bytes(std::array::from_fn(|i| packet[at + i]));
    let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| packet[at + i]));
    let long = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| packet[at + i]));
    let is_sound = short(28) == STREAM && word(24) as usize <= len - HEADER;
    let header = Header {
        ports: Ports {
            guest: word(16),
            host: word(20),
        },
        len: if is_sound { word(24) } else { 0 },
        op: if is_sound { short(30) } else { 0 },
        flags: word(32),
        window: word(36),
        forwarded: word(40),
    };
    let is_ours = (long(0), long(8)) == (cid, HOST_CID);
    packet.check()?;
    Ok(is_ours.then_some((header, packet)))
}

/// Gives the guest a packet, whose payload is in `packet` already. Returns its whole length.
pub(super) fn store(
    header: &Header,
    packet: &mut Buffer<'_>,
    chain: &mut Chain,
    cid: u64,
) -> Result<usize, Fault> {
    let fields = [
        &HOST_CID.to_le_bytes()[..],
        &cid.to_le_bytes(),
        &header.ports.host.to_le_bytes(),
        &header.ports.guest.to_le_bytes(),
        &header.len.to_le_bytes(),
        &STREAM.to_le_bytes(),
        &header.op.to_le_bytes(),
        &header.flags.to_le_bytes(),
        &header.window.to_le_bytes(),
        &header.forwarded.to_le_bytes(),
    ];
    (packet.iter_mut().zip(fields.into_iter().flatten())).for_each(|(to, from)| *to = *from);
    let len = HEADER + header.len as usize;
    chain.writable.store(packet, 0..len)?;
    Ok(len)
}
