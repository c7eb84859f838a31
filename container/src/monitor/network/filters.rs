//! The filters of traffic control that pass frames between an interface and its tap.

use std::io;

use container_protocol::netlink::Netlink;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::tc::*;

/// The ports that stay with the host's side. They are all that have the first one's bits.
pub(super) const HOSTS_PORTS: (u16, u16) = (0xf800, 0xffff);

const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;
/// The handle of an interface's ingress queue.
const INGRESS: u32 = 0xffff_0000;
/// Each of our filters has its priority, and the protocol that it is for.
const ANSWERS: (u32, u16) = (0xc0dc, 0x0800);
const ARP: (u32, u16) = (0xc0dd, 0x0806);
const ALL: (u32, u16) = (0xc0de, 3);

/// Our filters on one interface.
pub(super) struct Filters {
    index: u32,
    is_our_queue: bool,
}

impl Filters {
    /// Sends out of `to` all that arrives at `from`.
    pub(super) fn redirect(netlink: &Netlink, from: u32, to: u32) -> io::Result<Self> {
        let mut filters = Self {
            index: from,
            is_our_queue: false,
        };
        let mut ingress = filters.queue();
        ingress.attributes = vec![TcAttribute::Kind("ingress".into())];
        match netlink.change(libc::RTM_NEWQDISC, CREATE, &ingress) {
            // A monitor that was killed has left its filters.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => filters.remove(netlink),
            made => filters.is_our_queue = made.map(|()| true)?,
        }
        let action = (TcMirrorActionType::EgressRedir, TcActionType::Stolen);
        filters.pass(netlink, ALL, action, to).map(|()| filters)
    }

    /// Lets the host's side hear the answers of DNS servers at [`HOSTS_PORTS`], and of ARP as well as `tap`.
    pub(super) fn keep_answers(&self, netlink: &Netlink, tap: u32) -> io::Result<()> {
        let key = |off, mask: u32, value: u32| {
            let mut key = TcU32Key::default();
            (key.off, key.mask, key.val) = (off, mask, value);
            key
        };
        let (mut selector, ports) = (TcU32Selector::default(), u32::from(HOSTS_PORTS.0));
        // A header of the usual length, and after it the two ports.
        selector.keys = vec![
            key(0, 0x0f00_0000, 0x0500_0000),
            key(20, 0xffff_0000 | ports, 53 << 16 | ports),
        ];
        (selector.nkeys, selector.flags) = (2, TcU32SelectorFlags::Terminal);
        let option = TcOption::U32(TcFilterU32Option::Selector(selector));
        self.add(netlink, ANSWERS, TcFilterU32::KIND, option)?;
        let action = (TcMirrorActionType::EgressMirror, TcActionType::Ok);
        self.pass(netlink, ARP, action, tap)
    }

    /// The interface may be gone.
    pub(super) fn remove(&self, netlink: &Netlink) {
        if self.is_our_queue {
            return drop(netlink.change(libc::RTM_DELQDISC, 0, &self.queue()));
        }
        for which in [ANSWERS, ARP, ALL] {
            let _ = netlink.change(libc::RTM_DELTFILTER, 0, &self.filter(which));
        }
    }

    fn pass(
        &self,
        netlink: &Netlink,
        which: (u32, u16),
        (how, then): (TcMirrorActionType, TcActionType),
        to: u32,
    ) -> io::Result<()> {
        let mut mirror = TcMirror::default();
        (mirror.eaction, mirror.ifindex, mirror.generic.action) = (how, to, then);
        let mirror = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind(TcActionMirror::KIND.into()),
            TcActionAttribute::Options(vec![mirror]),
        ];
        let option = TcOption::MatchAll(TcFilterMatchAllOption::Action(vec![action]));
        self.add(netlink, which, TcFilterMatchAll::KIND, option)
    }

    fn add(
        &self,
        netlink: &Netlink,
        which: (u32, u16),
        kind: &str,
        option: TcOption,
    ) -> io::Result<()> {
        let mut filter = self.filter(which);
        filter.attributes = vec![
            TcAttribute::Kind(kind.into()),
            TcAttribute::Options(vec![option]),
        ];
        netlink.change(libc::RTM_NEWTFILTER, CREATE, &filter)
    }

    fn queue(&self) -> TcMessage {
        let mut queue = TcMessage::with_index(self.index.cast_signed());
        (queue.header.handle, queue.header.parent) = (INGRESS.into(), TcHandle::INGRESS);
        queue
    }

    fn filter(&self, (priority, protocol): (u32, u16)) -> TcMessage {
        let mut filter = TcMessage::with_index(self.index.cast_signed());
        filter.header.parent = INGRESS.into();
        filter.header.info = priority << 16 | u32::from(protocol.to_be());
        filter
    }
}
