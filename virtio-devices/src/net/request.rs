//! One frame, behind its `virtio_net_hdr` (5.1.6).

use std::io::{self, Read, Write};

use memory_backend::Memory;

use super::Tap;
use crate::chain::Chain;
use crate::device::Fault;

const HEADER: usize = 12;
/// The offset of the header's `num_buffers`, the one field that matters with no offloads.
const NUM_BUFFERS: usize = 10;
/// The largest MTU, with an Ethernet header and a VLAN tag.
const MAX_PACKET: usize = HEADER + 65_535 + 18;

pub(super) enum Received {
    /// This many bytes were written to the chain.
    Frame(usize),
    /// The chain is unused: no frame was waiting, or one too large for it was dropped.
    Nothing,
    Gone(io::Error),
}

pub(super) fn receive(
    tap: &Tap,
    memory: &dyn Memory,
    chain: &mut Chain,
) -> Result<Received, Fault> {
    let room = chain.writable.len().min(MAX_PACKET);
    if room < HEADER {
        return Err(Fault::Driver("a receive buffer smaller than its header"));
    }
    // A tap cuts a frame to fit in silence; the extra byte shows when it has.
    let mut packet = memory.buffer(room + 1)?;
    let len = match (&tap.0).read(&mut packet[HEADER..]) {
        Ok(len) if HEADER + len <= room => HEADER + len,
        Ok(_) => return Ok(Received::Nothing),
        Err(error) => {
            return Ok(match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Received::Nothing,
                _ => Received::Gone(error),
            });
        }
    };
    packet[NUM_BUFFERS] = 1;
    chain.writable.store(&mut packet, 0..len)?;
    Ok(Received::Frame(len))
}

/// Like a wire, it loses a frame of an impossible size, or one that the other end cannot take.
pub(super) fn transmit(tap: &Tap, memory: &dyn Memory, chain: &mut Chain) -> Result<(), Fault> {
    let len = chain.readable.len();
    if (HEADER + 1..=MAX_PACKET).contains(&len) {
        let mut packet = memory.buffer(len)?;
        chain.readable.load(&mut packet, 0..len)?;
        let _ = (&tap.0).write(&packet[HEADER..]);
    }
    Ok(())
}
