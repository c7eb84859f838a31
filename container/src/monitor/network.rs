//! Joins the VM to the network namespace that the engine has made.
//!
//! Each interface there gets a tap, and traffic control passes every frame from one to the other.
//! The guest takes the interface's addresses and routes, so nothing outside can tell the difference.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use container_protocol::Interface;
use container_protocol::netlink::{Netlink, bytes_of};
use netlink_packet_core::{DecodeError, Emitable, NLM_F_CREATE, NLM_F_EXCL, NlasIterator};
use netlink_packet_core::{Parseable, parse_string, parse_u32};
use netlink_packet_route::AddressFamily::{Inet, Inet6};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};
use netlink_packet_route::{address::*, neighbour::*, route::*, tc::*};
use vmm::{Mac, NetConfig};

use crate::error::{During, Result, refuse};

const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;
/// The handle of an interface's ingress queue.
const INGRESS: u32 = 0xffff_0000;
/// Our filter's priority, and every protocol.
const FILTER: u32 = (0xc0de << 16) | (3_u16.to_be() as u32);

/// Keeps other VMs out of this network namespace until it is dropped: an abstract socket's name is
/// unique in one, and ends with its process.
pub(super) fn claim() -> Result<UnixDatagram> {
    let name = SocketAddr::from_abstract_name("cryptvmm-oci");
    match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => refuse(
            "another container's VM has this network namespace, and two VMs cannot share one. Run \
             one container at a time in a pod.",
        ),
        bound => bound.during("claim the network namespace"),
    }
}

/// The engine's interfaces. Dropping it gives their traffic back to them.
pub(super) struct Network {
    netlink: Netlink,
    links: Vec<Link>,
    /// Each interface that is joined, and whether its ingress queue is ours.
    joined: Vec<(u32, bool)>,
}

struct Link {
    index: u32,
    name: String,
    mtu: u32,
    mac: Option<Mac>,
    is_up: bool,
}

impl Link {
    /// It reads only the attributes that it needs, since each kernel adds to the others.
    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let header = LinkHeader::parse(bytes)?;
        let find = |kind| {
            let mut all = NlasIterator::new(&bytes[header.buffer_len()..]).flatten();
            let found = all.find(|attribute| attribute.kind() == kind);
            found.map_or(Vec::new(), |attribute| attribute.value().to_vec())
        };
        let mac = find(libc::IFLA_ADDRESS).try_into().ok().map(Mac);
        Ok(Self {
            index: header.index,
            name: parse_string(&find(libc::IFLA_IFNAME))?,
            mtu: parse_u32(&find(libc::IFLA_MTU))?,
            mac: mac.filter(|_| header.link_layer_type == LinkLayerType::Ether),
            is_up: header.flags & (LinkFlags::Up | LinkFlags::Loopback) == LinkFlags::Up,
        })
    }
}

fn links(netlink: &Netlink) -> Result<Vec<Link>> {
    let links = netlink.dump(libc::RTM_GETLINK, &LinkHeader::default(), Link::parse);
    links.during("list the interfaces")
}

/// All objects of a kind, for IPv4 and IPv6. Each starts with its family.
fn dump<M: Default + Emitable + Parseable<[u8]>>(netlink: &Netlink, kind: u16) -> Result<Vec<M>> {
    let is_ip = |bytes: &[u8]| matches!(bytes.first().map(|&it| it.into()), Some(Inet | Inet6));
    let parse = |bytes: &[u8]| is_ip(bytes).then(|| M::parse(bytes)).transpose();
    let all = netlink.dump(kind, &M::default(), parse);
    let all = all.during("read the network's settings")?;
    Ok(all.into_iter().flatten().collect())
}

fn tap_name(number: usize) -> String {
    format!("cryptvmm{number}")
}

impl Network {
    pub(super) fn find() -> Result<Self> {
        let netlink = Netlink::open().during("open netlink")?;
        let mut links = links(&netlink)?;
        links.retain(|link| link.is_up);
        if let Some(link) = links.iter().find(|link| link.mac.is_none()) {
            return refuse(format_args!(
                "the interface {:?} is not Ethernet, so a VM cannot use it",
                link.name
            ));
        }
        Ok(Self {
            netlink,
            links,
            joined: Vec::new(),
        })
    }

    /// The VM's devices. It makes their taps, which end with it.
    pub(super) fn devices(&self) -> Vec<NetConfig> {
        let device = |(number, link): (usize, &Link)| {
            let mut device = NetConfig::new(format!("eth{number}"), tap_name(number));
            device.guest_mac = link.mac;
            device
        };
        self.links.iter().enumerate().map(device).collect()
    }

    pub(super) fn for_guest(&self) -> Result<Vec<Interface>> {
        let addresses: Vec<AddressMessage> = dump(&self.netlink, libc::RTM_GETADDR)?;
        let neighbours: Vec<NeighbourMessage> = dump(&self.netlink, libc::RTM_GETNEIGH)?;
        let mut routes: Vec<RouteMessage> = dump(&self.netlink, libc::RTM_GETROUTE)?;
        routes.retain(|RouteMessage { header, .. }| {
            header.table == RouteHeader::RT_TABLE_MAIN && header.protocol != RouteProtocol::Kernel
        });
        let mut attributes = routes.iter().flat_map(|route| &route.attributes);
        if attributes.any(|it| matches!(it, RouteAttribute::MultiPath(_))) {
            return refuse(
                "the network has a route with several paths, which is not copied to a VM",
            );
        }
        // A gateway must be reachable before a route can use it.
        let is_gateway = |it: &RouteAttribute| matches!(it, RouteAttribute::Gateway(_));
        routes.sort_by_key(|route| route.attributes.iter().any(is_gateway));

        let describe = |link: &Link| {
            let (index, way_out) = (link.index, RouteAttribute::Oif(link.index));
            let addresses = addresses.iter().filter(|it| it.header.index == index);
            let neighbours = neighbours.iter().filter(|it| it.header.ifindex == index);
            let routes = routes.iter().filter(|it| it.attributes.contains(&way_out));
            Interface {
                name: link.name.clone(),
                mtu: link.mtu,
                addresses: addresses.cloned().filter_map(address).collect(),
                neighbours: neighbours.cloned().filter_map(neighbour).collect(),
                routes: routes.cloned().map(route).collect(),
            }
        };
        Ok(self.links.iter().map(describe).collect())
    }

    /// Call it once the taps exist.
    pub(super) fn join(&mut self) -> Result<()> {
        let all = links(&self.netlink)?;
        for (number, link) in self.links.iter().enumerate() {
            let tap = all.iter().find(|tap| tap.name == tap_name(number));
            let tap = tap.ok_or("it is gone").during("find the tap")?;
            // The host must not speak on the tap. It may have no IPv6 at all.
            let _ = std::fs::write(
                format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", tap.name),
                "1",
            );
            self.netlink
                .bring_up(tap.index, link.mtu)
                .during("bring up the tap")?;
            for (from, to) in [(tap.index, link.index), (link.index, tap.index)] {
                let is_ours = redirect(&self.netlink, from, to).during(format_args!(
                    "join {} to its tap, with the modules sch_ingress, cls_matchall and act_mirred",
                    link.name
                ))?;
                self.joined.push((from, is_ours));
            }
        }
        Ok(())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for &(index, is_ours) in &self.joined {
            // The interface may be gone.
            let _ = match is_ours {
                true => self.netlink.change(libc::RTM_DELQDISC, 0, &queue(index)),
                false => self.netlink.change(libc::RTM_DELTFILTER, 0, &filter(index)),
            };
        }
    }
}

/// This and the next two keep only what means the same in the guest.
fn address(mut address: AddressMessage) -> Option<Vec<u8>> {
    use AddressAttribute::{Address, Broadcast, Local};
    let (header, attributes) = (&mut address.header, &mut address.attributes);
    // The guest makes the same link-local address from the same MAC address.
    let is_automatic = header.family == Inet6 && header.scope == AddressScope::Link;
    header.flags = AddressHeaderFlags::Nodad;
    attributes.retain(|it| matches!(it, Address(_) | Local(_) | Broadcast(_)));
    (!is_automatic).then(|| bytes_of(&address))
}

fn neighbour(mut neighbour: NeighbourMessage) -> Option<Vec<u8>> {
    use NeighbourAttribute::{Destination, LinkLayerAddress};
    let attributes = &mut neighbour.attributes;
    attributes.retain(|it| matches!(it, Destination(_) | LinkLayerAddress(_)));
    (neighbour.header.state == NeighbourState::Permanent).then(|| bytes_of(&neighbour))
}

fn route(mut route: RouteMessage) -> Vec<u8> {
    use RouteAttribute::{Destination, Gateway, Metrics, PrefSource, Priority, Via};
    route.attributes.retain(|it| {
        matches!(
            it,
            Destination(_) | Gateway(_) | Via(_) | Priority(_) | PrefSource(_) | Metrics(_)
        )
    });
    // The other flags report a state, and cannot be asked for.
    route.header.flags &= RouteFlags::Onlink;
    bytes_of(&route)
}

/// An interface's ingress queue.
fn queue(index: u32) -> TcMessage {
    let mut queue = TcMessage::with_index(index.cast_signed());
    (queue.header.handle, queue.header.parent) = (INGRESS.into(), TcHandle::INGRESS);
    queue
}

/// Our filter in that queue.
fn filter(index: u32) -> TcMessage {
    let mut filter = TcMessage::with_index(index.cast_signed());
    (filter.header.parent, filter.header.info) = (INGRESS.into(), FILTER);
    filter
}

/// Sends out of `to` all that arrives at `from`. Returns whether it had to make the queue.
fn redirect(netlink: &Netlink, from: u32, to: u32) -> io::Result<bool> {
    let mut ingress = queue(from);
    ingress.attributes = vec![TcAttribute::Kind("ingress".into())];
    let is_new = match netlink.change(libc::RTM_NEWQDISC, CREATE, &ingress) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // A monitor that was killed has left its filter.
            let _ = netlink.change(libc::RTM_DELTFILTER, 0, &filter(from));
            false
        }
        made => made.map(|()| true)?,
    };
    let mut mirror = TcMirror::default();
    (mirror.eaction, mirror.ifindex) = (TcMirrorActionType::EgressRedir, to);
    mirror.generic.action = TcActionType::Stolen;
    let mirror = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.into()),
        TcActionAttribute::Options(vec![mirror]),
    ];
    let actions = TcOption::MatchAll(TcFilterMatchAllOption::Action(vec![action]));
    let mut rule = filter(from);
    rule.attributes = vec![
        TcAttribute::Kind(TcFilterMatchAll::KIND.into()),
        TcAttribute::Options(vec![actions]),
    ];
    netlink.change(libc::RTM_NEWTFILTER, CREATE, &rule)?;
    Ok(is_new)
}
