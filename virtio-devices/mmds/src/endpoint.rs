//! The service as one network interface reaches it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::{AccessError, Buffer};
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, HardwareAddress,
    IpCidr, IpEndpoint, IpProtocol, Ipv4Packet, TcpPacket,
};

use crate::connection::{Connection, PORT};
use crate::store::CONNECTIONS;
use crate::wire::{Outbox, Wire};
use crate::{Store, Version, token};

/// Takes the guest's Ethernet frames for one IPv4 address, and makes those that answer them.
pub struct Endpoint {
    store: Arc<Store>,
    interface: usize,
    address: Ipv4Addr,
    version: Version,
    stack: Interface,
    sockets: SocketSet<'static>,
    /// Each in the place of its slot.
    connections: [Option<Connection>; CONNECTIONS],
    outbox: Outbox,
    timeout: Option<Duration>,
}

/// What a frame for our address holds.
enum Addressed<'frame> {
    Arp(ArpRepr),
    Ip(Ipv4Packet<&'frame [u8]>),
}

impl Endpoint {
    /// The endpoint on the store's interface of that number.
    ///
    /// # Panics
    /// If `address` is a broadcast or multicast one.
    pub fn new(store: Arc<Store>, interface: usize, address: Ipv4Addr, version: Version) -> Self {
        let (mut config, mut outbox) = (Config::new(HardwareAddress::Ip), Outbox::default());
        // Only so that a restored guest's old connections do not meet the same numbers again.
        config.random_seed = token::now().subsec_nanos().into();
        let mut wire = Wire {
            incoming: None,
            outbox: &mut outbox,
        };
        let mut stack = Interface::new(config, &mut wire, now());
        // With no prefix, the guest is on our link whatever its address.
        stack.update_ip_addrs(|all| all.extend([IpCidr::new(address.into(), 0)]));
        Self {
            store,
            interface,
            address,
            version,
            stack,
            sockets: SocketSet::new(Vec::new()),
            connections: Default::default(),
            outbox,
            timeout: None,
        }
    }

    /// Returns whether `frame` is for the service, and so must not go on to the host's network. It
    /// does not touch the memory, so `frame` can be in a [`Buffer`]. Call [`Self::serve`] next.
    pub fn intercept(&mut self, frame: &[u8]) -> bool {
        let Ok(frame) = EthernetFrame::new_checked(frame) else {
            return false;
        };
        let Some(addressed) = self.addressed(&frame) else {
            return false;
        };
        self.store.count("rx_accepted", 1);
        self.outbox.guest = frame.src_addr();
        match addressed {
            _ if self.outbox.is_full() => self.store.count("rx_accepted_err", 1),
            Addressed::Arp(arp) => self.outbox.answer_arp(arp, self.address),
            Addressed::Ip(packet) if self.admit(&packet) => {
                self.store.count("rx_count", 1);
                let mut wire = Wire {
                    incoming: Some(packet.into_inner()),
                    outbox: &mut self.outbox,
                };
                self.stack
                    .poll_ingress_single(now(), &mut wire, &mut self.sockets);
            }
            Addressed::Ip(_) => self.store.count("rx_accepted_unusual", 1),
        }
        true
    }

    fn addressed<'frame>(&self, frame: &EthernetFrame<&'frame [u8]>) -> Option<Addressed<'frame>> {
        match frame.ethertype() {
            EthernetProtocol::Arp => {
                let arp = ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).ok()?).ok()?;
                let is_ours = matches!(arp, ArpRepr::EthernetIpv4 { target_protocol_addr, .. }
                    if target_protocol_addr == self.address);
                is_ours.then_some(Addressed::Arp(arp))
            }
            EthernetProtocol::Ipv4 => {
                let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
                (packet.dst_addr() == self.address).then_some(Addressed::Ip(packet))
            }
            _ => None,
        }
    }

    /// Whether the stack is to see `packet`. A SYN gets a connection; with none free it is dropped,
    /// so that the guest tries again.
    fn admit(&mut self, packet: &Ipv4Packet<&[u8]>) -> bool {
        let segment = TcpPacket::new_checked(packet.payload()).ok();
        let Some(segment) = segment.filter(|_| packet.next_header() == IpProtocol::Tcp) else {
            return false;
        };
        if segment.dst_port() != PORT {
            return true;
        }
        let guest = IpEndpoint::new(packet.src_addr().into(), segment.src_port());
        if let Some(connection) = self.connection_to(guest) {
            return segment.payload().is_empty() || connection.is_in_order(segment.seq_number());
        } else if !segment.syn() {
            return true;
        }
        let Some(free) = self.connections.iter().position(Option::is_none) else {
            return false;
        };
        let (slot, syn) = (self.store.slot(self.interface, free), segment.seq_number());
        self.connections[free] = Some(Connection::new(&mut self.sockets, guest, syn, slot));
        self.store.count("connections_created", 1);
        true
    }

    fn connection_to(&mut self, guest: IpEndpoint) -> Option<&mut Connection> {
        let mut open = self.connections.iter_mut().flatten();
        open.find(|connection| connection.guest == guest)
    }

    /// Answers requests, and does what is due. The caller must hold no [`Buffer`].
    pub fn serve(&mut self) {
        for connection in self.connections.iter_mut().flatten() {
            let socket = self.sockets.get_mut(connection.socket);
            connection.serve(socket, &self.store, self.version);
        }
        loop {
            let before = self.outbox.frames.len();
            let mut wire = Wire {
                incoming: None,
                outbox: &mut self.outbox,
            };
            self.stack.poll_egress(now(), &mut wire, &mut self.sockets);
            if self.outbox.frames.len() == before {
                break;
            }
        }
        self.end_those(|socket| !socket.is_open() || socket.state() == State::Listen);
        self.timeout = self.stack.poll_delay(now(), &self.sockets).map(Into::into);
    }

    fn end_those(&mut self, has_ended: impl Fn(&Socket<'_>) -> bool) {
        for place in &mut self.connections {
            if let Some(ended) = place.take_if(|it| has_ended(self.sockets.get(it.socket))) {
                self.sockets.remove(ended.socket);
                ended.clear_slot(&self.store);
                self.store.count("connections_destroyed", 1);
            }
        }
    }

    /// How soon to [`serve`](Self::serve) again, even if no frame comes or goes.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.filter(|_| !self.outbox.is_full())
    }

    /// The length of the next frame for the guest, if one waits.
    pub fn next_len(&self) -> Option<usize> {
        self.outbox.frames.front().map(Vec::len)
    }

    /// Moves that frame into the end of `buffer`, which is of the store's memory. Returns false if
    /// its connection has ended meanwhile. TCP makes up for one that is lost to an error.
    ///
    /// # Panics
    /// If `buffer` is shorter than [`Self::next_len`].
    pub fn take_next(&mut self, buffer: &mut Buffer<'_>) -> Result<bool, AccessError> {
        let Some(frame) = self.outbox.frames.pop_front() else {
            return Ok(false);
        };
        let (start, end) = (buffer.len() - frame.len(), buffer.len());
        buffer[start..].copy_from_slice(&frame);
        let packet = Ipv4Packet::new_unchecked(&frame[ETHERNET_HEADER_LEN..]);
        if EthernetFrame::new_unchecked(&frame).ethertype() == EthernetProtocol::Ipv4 {
            let (segment, to) = (
                TcpPacket::new_unchecked(packet.payload()),
                packet.dst_addr(),
            );
            let (number, len) = (segment.seq_number(), segment.payload().len());
            match self.connection_to(IpEndpoint::new(to.into(), segment.dst_port())) {
                Some(connection) if segment.syn() => connection.reply_start = Some(number + 1),
                _ if len == 0 => {}
                connection => match connection.and_then(|it| it.place_of(number, len)) {
                    Some(offset) => buffer.load(end - len..end, offset)?,
                    None => return Ok(false),
                },
            }
            let mut whole = TcpPacket::new_unchecked(&mut buffer[end - packet.payload().len()..]);
            whole.fill_checksum(&self.address.into(), &to.into());
        }
        self.store.count("tx_frames", 1);
        self.store.count("tx_bytes", frame.len());
        Ok(true)
    }

    /// Forgets the guest's connections. The caller must hold no [`Buffer`].
    pub fn reset(&mut self) {
        self.end_those(|_| true);
        self.outbox.frames.clear();
        self.timeout = None;
    }
}

fn now() -> Instant {
    Instant::from_micros(i64::try_from(token::now().as_micros()).unwrap_or(i64::MAX))
}
