//! Frames on a stream socket, each behind its length, as passt takes them. A frame passes whole or
//! not yet, so no part of one rests in this process.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use memory_backend::{Buffer, Memory};
use rustix::net::{RecvFlags, recv};

use super::{HEADER, MAX_PACKET};
use crate::fault::Fault;

/// In a packet's buffer, the length takes the place of the header's last bytes.
const PREFIX: usize = 4;
/// The kernel never splits a write of this size to a Unix socket. It is enough for jumbo frames.
const MAX_SENT: usize = 16 << 10;

/// The next frame, behind a header of zeros. `Interrupted` means that only part of it has come.
pub(super) fn receive<'memory>(
    mut socket: &File,
    memory: &'memory dyn Memory,
) -> Result<io::Result<Buffer<'memory>>, Fault> {
    let mut prefix = [0; PREFIX];
    if let Err(error) = peek(socket, &mut prefix) {
        return Ok(Err(error));
    }
    let len = HEADER + u32::from_be_bytes(prefix) as usize;
    if len > MAX_PACKET {
        return Ok(Err(ErrorKind::InvalidData.into()));
    }
    let mut packet = memory.buffer(len)?;
    let framed = &mut packet[HEADER - PREFIX..];
    let read = peek(socket, framed).and_then(|()| socket.read_exact(framed));
    framed[..PREFIX].fill(0);
    Ok(read.map(|()| packet))
}

fn peek(socket: &File, bytes: &mut [u8]) -> io::Result<()> {
    match recv(socket, &mut *bytes, RecvFlags::PEEK)?.0 {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        count if count < bytes.len() => Err(ErrorKind::Interrupted.into()),
        _ => Ok(()),
    }
}

/// Sends or drops the frame in `packet`. Returns false if the socket has no room for it yet.
pub(super) fn transmit(mut socket: &File, packet: &mut [u8]) -> bool {
    let frame = &packet[HEADER..];
    if frame.len() > MAX_SENT || is_for_loopback(frame) {
        return true;
    }
    let len = u32::try_from(frame.len()).expect("a short frame");
    packet[HEADER - PREFIX..HEADER].copy_from_slice(&len.to_be_bytes());
    let written = socket.write(&packet[HEADER - PREFIX..]);
    !written.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// To the host's kernel 127.0.0.0/8 and 0.0.0.0 mean its loopback, and passt is not relied on to
/// refuse them.
fn is_for_loopback(frame: &[u8]) -> bool {
    const IPV4: [u8; 2] = [8, 0];
    const DESTINATION: usize = 30;
    matches!(frame.get(DESTINATION), Some(0 | 127)) && frame[12..14] == IPV4
}

/// passt learns the guest's address from any frame, and until then sends to none. This one has an
/// experimental EtherType.
pub(super) fn introduce(mut socket: &UnixStream, mac: [u8; 6]) -> io::Result<()> {
    let frame = [&[0xFF; 6][..], &mac, &[0x88, 0xB5], &[0; 46]].concat();
    socket.write_all(&[&60u32.to_be_bytes()[..], &frame].concat())
}
