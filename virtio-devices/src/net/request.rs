//! One frame, behind its `virtio_net_hdr` (5.1.6).

use std::collections::VecDeque;
use std::io::{self, Write};

use memory_backend::{Buffer, Memory};
use mmds::Endpoint;

use super::offload::Offloads;
use super::{HEADER, MAX_PACKET, Tap, stream};
use crate::chain::Chain;
use crate::fault::Fault;

/// The offset of the header's `num_buffers`.
const NUM_BUFFERS: usize = 10;

pub(super) enum Received {
    /// This many bytes were written, filling each chain before the next.
    Frame(usize),
    /// The chains are unused: a frame that the driver cannot take was dropped.
    Dropped,
    /// No frame was waiting.
    Nothing,
    /// The next frame is on its way.
    Soon,
    Gone(io::Error),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sent {
    ToHost,
    ToMmds,
    /// The stream is full, so the frame must be sent again.
    NotYet,
}

/// Writes one frame to the first of `chains`, or across them if the driver merges buffers.
pub(super) fn receive(
    tap: &Tap,
    offloads: Offloads,
    memory: &dyn Memory,
    chains: &VecDeque<Chain>,
) -> Result<Received, Fault> {
    let room = room_in(chains)?;
    let packet = match tap.is_stream {
        true => stream::receive(&tap.file, memory)?,
        // A tap cuts a frame to fit in silence; the extra byte shows when it has.
        false => memory.receive(&tap.file, start_of(tap)..room + 1)?,
    };
    let mut packet = match packet {
        Ok(packet) => packet,
        Err(error) => {
            return Ok(match error.kind() {
                io::ErrorKind::WouldBlock => Received::Nothing,
                io::ErrorKind::Interrupted => Received::Soon,
                _ => Received::Gone(error),
            });
        }
    };
    let len = packet.len();
    if !(HEADER..=room).contains(&len) || !offloads.admit(&mut packet) {
        return Ok(Received::Dropped);
    }
    deliver(packet, chains)
}

/// The same for the frame of `len` bytes that the metadata service has ready.
pub(super) fn receive_metadata(
    (mmds, len): (&mut Endpoint, usize),
    memory: &dyn Memory,
    chains: &VecDeque<Chain>,
) -> Result<Received, Fault> {
    let (room, mut packet) = (room_in(chains)?, memory.buffer(HEADER + len)?);
    if !mmds.take_next(&mut packet)? || packet.len() > room {
        return Ok(Received::Dropped);
    }
    deliver(packet, chains)
}

fn room_in(chains: &VecDeque<Chain>) -> Result<usize, Fault> {
    let lens = chains.iter().map(|chain| chain.writable.len());
    if lens.clone().any(|len| len < HEADER) {
        return Err(Fault::Driver("a receive buffer smaller than its header"));
    }
    Ok(lens.sum::<usize>().min(MAX_PACKET))
}

fn deliver(mut packet: Buffer<'_>, chains: &VecDeque<Chain>) -> Result<Received, Fault> {
    let len = packet.len();
    let count = u16::try_from(shares(len, chains).count()).unwrap_or(u16::MAX);
    packet[NUM_BUFFERS..HEADER].copy_from_slice(&count.to_le_bytes());
    let mut done = 0;
    for (chain, share) in chains.iter().zip(shares(len, chains)) {
        // On a copy, so that after a lock the chains are whole for the next frame.
        (chain.writable.clone()).store(&mut packet, done..done + share)?;
        done += share;
    }
    Ok(Received::Frame(len))
}

/// How many of `len` bytes go to each of the chains that get any.
pub(super) fn shares(mut len: usize, chains: &VecDeque<Chain>) -> impl Iterator<Item = usize> {
    chains.iter().map_while(move |chain| {
        let share = chain.writable.len().min(len);
        len -= share;
        (share > 0).then_some(share)
    })
}

/// Like a wire, it loses a frame of an impossible size, or one that a tap cannot take.
pub(super) fn transmit(
    tap: &mut Tap,
    memory: &dyn Memory,
    chain: &mut Chain,
) -> Result<Sent, Fault> {
    let len = chain.readable.len();
    if (HEADER + 1..=MAX_PACKET).contains(&len) {
        let mut packet = memory.buffer(len)?;
        chain.readable.load(&mut packet, 0..len)?;
        if let Some(mmds) = &mut tap.mmds
            && mmds.intercept(&packet[HEADER..])
        {
            drop(packet);
            mmds.serve();
            return Ok(Sent::ToMmds);
        } else if !tap.is_stream {
            let _ = (&tap.file).write(&packet[start_of(tap)..]);
        } else if !stream::transmit(&tap.file, &mut packet) {
            return Ok(Sent::NotYet);
        }
    }
    Ok(Sent::ToHost)
}

/// Where the part of a packet that `tap` carries starts.
fn start_of(tap: &Tap) -> usize {
    if tap.has_headers { 0 } else { HEADER }
}
