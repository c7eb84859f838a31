//! One stream between a Unix socket and the guest, with its credit (5.10.6.3).
//!
//! ```text
//! the host connects:  Greeting -> ToRequest -> Requested -> Open -> Left
//! the guest connects:                          ToRespond -> Open -> Left
//! ```

use std::num::Wrapping;
use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, read};
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

use super::backlog::Backlog;
use super::request::{
    CLOSED, CREDIT_REQUEST, CREDIT_UPDATE, DATA, Header, NO_RECEIVE, NO_SEND, Ports, REQUEST,
    RESPONSE, SHUTDOWN,
};

/// The most bytes that the guest may send beyond those that the socket has taken.
const WINDOW: u32 = 64 << 10;
const MAX_GREETING: usize = 32;

#[derive(PartialEq, Eq)]
enum Phase {
    /// With as much of the `CONNECT` line as has come.
    Greeting(Vec<u8>),
    ToRequest,
    Requested,
    ToRespond,
    Open,
    /// The guest has gone. What it wrote before is still delivered.
    Left,
}

/// The connection cannot go on.
pub(super) struct Over;

pub(super) struct Connection {
    socket: OwnedFd,
    pub(super) ports: Ports,
    phase: Phase,
    is_readable: bool,
    backlog: Backlog,

    // To the guest.
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
    has_asked_for_credit: bool,
    // From the guest.
    received: Wrapping<u32>,
    announced: Wrapping<u32>,
    owes_credit: bool,

    // The flags of shutdowns.
    guest_shut: u32,
    host_shut: u32,
    host_shut_told: u32,
}

impl Connection {
    pub(super) fn from_host(socket: OwnedFd) -> Self {
        Self {
            socket,
            ports: Ports::default(),
            phase: Phase::Greeting(Vec::new()),
            is_readable: false,
            backlog: Backlog::default(),
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_window: 0,
            has_asked_for_credit: false,
            received: Wrapping(0),
            announced: Wrapping(0),
            owes_credit: false,
            guest_shut: 0,
            host_shut: 0,
            host_shut_told: 0,
        }
    }

    pub(super) fn from_guest(socket: OwnedFd, request: &Header) -> Self {
        Self {
            ports: request.ports,
            phase: Phase::ToRespond,
            guest_window: request.window,
            ..Self::from_host(socket)
        }
    }

    /// Takes a change of the socket. Returns the guest's port, if this completed the greeting.
    pub(super) fn on_event(&mut self, event: EventFlags) -> Result<Option<u32>, Over> {
        self.is_readable |= event.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
        if event.contains(EventFlags::HUP) {
            self.stop_writing();
        }
        if self.backlog.len() > 0 {
            match self.backlog.drain(&self.socket) {
                Ok(()) => self.pass_on_shutdown(),
                Err(Errno::AGAIN) => {}
                Err(_) => self.stop_writing(),
            }
        }
        self.read_greeting()
    }

    /// A byte at a time, since what follows the line is payload.
    fn read_greeting(&mut self) -> Result<Option<u32>, Over> {
        let Phase::Greeting(line) = &mut self.phase else {
            return Ok(None);
        };
        while !line.ends_with(b"\n") {
            let mut byte = [0];
            match read(&self.socket, &mut byte) {
                Ok(1) if line.len() < MAX_GREETING => line.extend(byte),
                Err(Errno::AGAIN) => return Ok(None),
                _ => return Err(Over),
            }
        }
        let line = String::from_utf8_lossy(line);
        let port = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [verb, port] if verb.eq_ignore_ascii_case("CONNECT") => port.parse().ok(),
            _ => None,
        };
        self.phase = Phase::ToRequest;
        port.map(Some).ok_or(Over)
    }

    /// Takes any packet of the guest's but a reset.
    pub(super) fn on_packet(&mut self, header: &Header, payload: &[u8]) -> Result<(), Over> {
        (self.guest_window, self.guest_forwarded) = (header.window, Wrapping(header.forwarded));
        match (&self.phase, header.op) {
            (Phase::Requested, RESPONSE) => {
                self.phase = Phase::Open;
                self.write(format!("OK {}\n", self.ports.host).as_bytes())?;
            }
            (Phase::Open, DATA) => {
                if self.guest_shut & NO_SEND != 0
                    || self.backlog.len() + payload.len() > WINDOW as usize
                {
                    return Err(Over);
                }
                self.received += header.len;
                self.write(payload)?;
            }
            (Phase::Open, SHUTDOWN) => {
                self.guest_shut |= header.flags & CLOSED;
                self.pass_on_shutdown();
                if self.guest_shut == CLOSED {
                    return Err(Over);
                }
            }
            (Phase::Open, CREDIT_REQUEST) => self.owes_credit = true,
            (Phase::Open, CREDIT_UPDATE) => {}
            _ => return Err(Over),
        }
        Ok(())
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<(), Over> {
        if self.backlog.len() == 0 {
            match send(&self.socket, bytes, SendFlags::NOSIGNAL) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN) => {}
                Err(_) => {
                    self.stop_writing();
                    return Ok(());
                }
            }
        }
        self.backlog.push(bytes).map_err(|_| Over)
    }

    /// The host program reads no more. What it has written still goes to the guest.
    fn stop_writing(&mut self) {
        self.host_shut |= NO_RECEIVE;
        self.backlog = Backlog::default();
    }

    fn pass_on_shutdown(&self) {
        // These fail only if the host program has gone.
        if self.guest_shut & NO_RECEIVE != 0 {
            let _ = shutdown(&self.socket, Shutdown::Read);
        }
        if self.guest_shut & NO_SEND != 0 && self.backlog.len() == 0 {
            let _ = shutdown(&self.socket, Shutdown::Write);
        }
    }

    /// Parts from the guest.
    pub(super) fn leave(&mut self) {
        (self.phase, self.guest_shut) = (Phase::Left, CLOSED);
        self.pass_on_shutdown();
    }

    pub(super) fn is_finished(&self) -> bool {
        self.phase == Phase::Left && self.backlog.len() == 0
    }

    /// The kind of packet that the guest should get next.
    pub(super) fn next_op(&self) -> Option<u16> {
        let may_have_data =
            self.is_readable && self.host_shut & NO_SEND == 0 && self.guest_shut & NO_RECEIVE == 0;
        let unannounced = (self.forwarded() - self.announced).0;
        match self.phase {
            Phase::ToRequest => Some(REQUEST),
            Phase::ToRespond => Some(RESPONSE),
            Phase::Greeting(_) | Phase::Requested | Phase::Left => None,
            _ if may_have_data && self.credit() > 0 => Some(DATA),
            _ if self.host_shut != self.host_shut_told => Some(SHUTDOWN),
            _ if self.owes_credit || unannounced >= WINDOW / 4 => Some(CREDIT_UPDATE),
            _ if may_have_data && !self.has_asked_for_credit => Some(CREDIT_REQUEST),
            _ => None,
        }
    }

    /// The next packet, with its payload in `room`. Until [`Self::commit`], nothing is used up,
    /// so a lock of the memory in between loses nothing.
    pub(super) fn prepare(&mut self, room: &mut [u8]) -> Option<Header> {
        let mut len = 0;
        if self.next_op()? == DATA {
            let most = room.len().min(self.credit() as usize);
            match recv(&self.socket, &mut room[..most], RecvFlags::PEEK) {
                Ok((count @ 1.., _)) => len = u32::try_from(count).expect("within the credit"),
                Err(Errno::AGAIN) => self.is_readable = false,
                _ => self.host_shut |= NO_SEND,
            }
        }
        let op = self.next_op()?;
        Some(Header {
            ports: self.ports,
            len,
            op,
            flags: if op == SHUTDOWN { self.host_shut } else { 0 },
            window: WINDOW,
            forwarded: self.forwarded().0,
        })
    }

    /// The guest has the packet that was prepared in `room`.
    pub(super) fn commit(&mut self, header: &Header, room: &mut [u8]) -> Result<(), Over> {
        (self.announced, self.owes_credit) = (Wrapping(header.forwarded), false);
        match header.op {
            REQUEST => self.phase = Phase::Requested,
            RESPONSE => self.phase = Phase::Open,
            SHUTDOWN => self.host_shut_told = header.flags,
            CREDIT_REQUEST => self.has_asked_for_credit = true,
            DATA => {
                self.sent += header.len;
                self.has_asked_for_credit = false;
                let len = header.len as usize;
                if read(&self.socket, &mut room[..len]) != Ok(len) {
                    return Err(Over);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn credit(&self) -> u32 {
        (self.guest_window).saturating_sub((self.sent - self.guest_forwarded).0)
    }

    fn forwarded(&self) -> Wrapping<u32> {
        self.received - Wrapping(u32::try_from(self.backlog.len()).expect("within the window"))
    }
}
