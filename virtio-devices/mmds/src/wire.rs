//! The link as smoltcp sees it: IPv4 packets. Ethernet is done here, since a guest may send to the
//! service by way of its gateway, and so to any hardware address.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr,
};

/// The same as Firecracker's, which a guest may have been set up with.
const OUR_MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
const MTU: usize = 1500;
/// Past this many frames that the guest has not taken, nothing more is sent or heard.
const BACKLOG: usize = 64;

/// Frames on their way to the guest. Where a reply belongs, they have zeros.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) frames: VecDeque<Vec<u8>>,
    /// The sender of the last frame.
    pub(crate) guest: EthernetAddress,
}

impl Outbox {
    pub(crate) fn is_full(&self) -> bool {
        self.frames.len() >= BACKLOG
    }

    /// Says that `address` is ours, if `arp` is a request.
    pub(crate) fn answer_arp(&mut self, arp: ArpRepr, address: Ipv4Addr) {
        if let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            ..
        } = arp
        {
            let reply = ArpRepr::EthernetIpv4 {
                operation: ArpOperation::Reply,
                source_hardware_addr: OUR_MAC,
                source_protocol_addr: address,
                target_hardware_addr: source_hardware_addr,
                target_protocol_addr: source_protocol_addr,
            };
            self.push(EthernetProtocol::Arp, reply.buffer_len(), |payload| {
                reply.emit(&mut ArpPacket::new_unchecked(payload));
            });
        }
    }

    fn push<T>(
        &mut self,
        ethertype: EthernetProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let mut frame = EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER_LEN + len]);
        let header = EthernetRepr {
            src_addr: OUR_MAC,
            dst_addr: self.guest,
            ethertype,
        };
        header.emit(&mut frame);
        let result = fill(frame.payload_mut());
        self.frames.push_back(frame.into_inner());
        result
    }
}

/// The link for one step of the stack.
pub(crate) struct Wire<'a> {
    pub(crate) incoming: Option<&'a [u8]>,
    pub(crate) outbox: &'a mut Outbox,
}

pub(crate) struct Incoming<'a>(&'a [u8]);
pub(crate) struct Outgoing<'a>(&'a mut Outbox);

impl Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing(self.outbox)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (!self.outbox.is_full()).then_some(Outgoing(self.outbox))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // A guest may leave its checksums to the device, and ours waits for the payload.
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl RxToken for Incoming<'_> {
    fn consume<T, F: FnOnce(&[u8]) -> T>(self, read: F) -> T {
        read(self.0)
    }
}

impl TxToken for Outgoing<'_> {
    fn consume<T, F: FnOnce(&mut [u8]) -> T>(self, len: usize, fill: F) -> T {
        self.0.push(EthernetProtocol::Ipv4, len, fill)
    }
}
