//! The addresses, routes and rules of a network namespace, in a form that another can be given.

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{Emitable, NLM_F_APPEND, NLM_F_CREATE, Parseable};
use netlink_packet_route::AddressFamily::{Inet, Inet6};
use netlink_packet_route::rule::RuleMessage;
use netlink_packet_route::{address::*, neighbour::*, route::*};
use serde::{Deserialize, Serialize};

use crate::netlink::{Netlink, bytes_of};

/// The body of a netlink message.
type Body = Vec<u8>;
/// For each interface that counts, the index that it is to have.
pub type Indexes = HashMap<u32, u32>;

/// They are those of IPv4 and IPv6.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    addresses: Vec<Body>,
    neighbours: Vec<Body>,
    /// In an order in which they can be added.
    routes: Vec<Body>,
    rules: Vec<Body>,
}

impl Tables {
    /// Reads all that concerns these interfaces, or none.
    pub fn read(netlink: &Netlink, indexes: &Indexes) -> io::Result<Self> {
        let addresses = dump(netlink, libc::RTM_GETADDR)?.into_iter();
        let neighbours = dump(netlink, libc::RTM_GETNEIGH)?.into_iter();
        Ok(Self {
            addresses: addresses.filter_map(|it| address(it, indexes)).collect(),
            neighbours: neighbours.filter_map(|it| neighbour(it, indexes)).collect(),
            routes: routes(netlink, indexes)?,
            rules: rules(netlink)?,
        })
    }

    /// Gives them to the caller's namespace, whose interfaces are up and have these `indexes`.
    pub fn write(&self, netlink: &Netlink, indexes: &Indexes) -> io::Result<()> {
        add(netlink, libc::RTM_NEWADDR, &self.addresses, &[])?;
        add(netlink, libc::RTM_NEWNEIGH, &self.neighbours, &[])?;
        // An address brings a route, which the engine may have removed.
        let present = routes(netlink, indexes)?;
        remove(netlink, libc::RTM_DELROUTE, &present, &self.routes)?;
        add(netlink, libc::RTM_NEWROUTE, &self.routes, &present)?;
        // A host with no IPv6 has no rules for it, and the guest's loopback still needs its own.
        let mut present = rules(netlink)?;
        present.retain(|rule| self.rules.iter().any(|it| it.first() == rule.first()));
        remove(netlink, libc::RTM_DELRULE, &present, &self.rules)?;
        add(netlink, libc::RTM_NEWRULE, &self.rules, &present)
    }
}

fn add(netlink: &Netlink, kind: u16, wanted: &[Body], present: &[Body]) -> io::Result<()> {
    let mut missing = wanted.iter().filter(|it| !present.contains(it));
    // Each network may bring a default route.
    missing.try_for_each(
        |it| match netlink.change_with(kind, NLM_F_CREATE | NLM_F_APPEND, it) {
            // The kernel has made it meanwhile.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added,
        },
    )
}

fn remove(netlink: &Netlink, kind: u16, present: &[Body], wanted: &[Body]) -> io::Result<()> {
    let mut others = present.iter().filter(|it| !wanted.contains(it));
    others.try_for_each(|it| netlink.change_with(kind, 0, it))
}

/// All objects of a kind. Each starts with its family.
fn dump<M: Default + Emitable + Parseable<[u8]>>(
    netlink: &Netlink,
    kind: u16,
) -> io::Result<Vec<M>> {
    let parse = |bytes: &[u8]| is_ip(bytes).then(|| M::parse(bytes)).transpose();
    let all = netlink.dump(kind, &M::default(), parse)?;
    Ok(all.into_iter().flatten().collect())
}

fn is_ip(body: &[u8]) -> bool {
    matches!(body.first().map(|&it| it.into()), Some(Inet | Inet6))
}

/// A rule knows an interface by its name.
fn rules(netlink: &Netlink) -> io::Result<Vec<Body>> {
    let mut all = netlink.dump(libc::RTM_GETRULE, &RuleMessage::default(), |it| {
        Ok(it.to_vec())
    })?;
    all.retain(|it| is_ip(it));
    Ok(all)
}

/// This and the next ones keep only what means the same in another kernel.
fn address(mut address: AddressMessage, indexes: &Indexes) -> Option<Body> {
    use AddressAttribute::{Address, Broadcast, Label, Local};
    let (header, attributes) = (&mut address.header, &mut address.attributes);
    // The same MAC address gives the same link-local address.
    let is_automatic = header.family == Inet6 && header.scope == AddressScope::Link;
    (header.index, header.flags) = (*indexes.get(&header.index)?, AddressHeaderFlags::Nodad);
    attributes.retain(|it| matches!(it, Address(_) | Local(_) | Broadcast(_) | Label(_)));
    (!is_automatic).then(|| bytes_of(&address))
}

fn neighbour(mut neighbour: NeighbourMessage, indexes: &Indexes) -> Option<Body> {
    use NeighbourAttribute::{Destination, LinkLayerAddress};
    let (header, attributes) = (&mut neighbour.header, &mut neighbour.attributes);
    header.ifindex = *indexes.get(&header.ifindex)?;
    attributes.retain(|it| matches!(it, Destination(_) | LinkLayerAddress(_)));
    (header.state == NeighbourState::Permanent).then(|| bytes_of(&neighbour))
}

fn routes(netlink: &Netlink, indexes: &Indexes) -> io::Result<Vec<Body>> {
    use RouteAttribute::{Gateway, MultiPath, Via};
    let mut all: Vec<RouteMessage> = dump(netlink, libc::RTM_GETROUTE)?;
    // A gateway must be reachable before a route can use it.
    let is_gateway = |it: &RouteAttribute| matches!(it, Gateway(_) | Via(_) | MultiPath(_));
    all.sort_by_key(|route| route.attributes.iter().any(is_gateway));
    Ok(all
        .into_iter()
        .filter_map(|it| route(it, indexes))
        .collect())
}

fn route(mut route: RouteMessage, indexes: &Indexes) -> Option<Body> {
    use RouteAttribute::{CacheInfo, Expires, MultiPath, NhId, Oif};
    let (header, attributes) = (&mut route.header, &mut route.attributes);
    let is_automatic = header.flags.contains(RouteFlags::Cloned)
        || header.table == libc::RT_TABLE_LOCAL && header.protocol == RouteProtocol::Kernel;
    // The other flags report a state, and cannot be asked for.
    header.flags &= RouteFlags::Onlink;
    attributes.retain(|it| !matches!(it, CacheInfo(_) | Expires(_) | NhId(_)));
    for attribute in attributes {
        match attribute {
            Oif(index) => *index = *indexes.get(index)?,
            MultiPath(hops) => {
                for hop in hops {
                    hop.interface_index = *indexes.get(&hop.interface_index)?;
                    hop.flags &= RouteNextHopFlags::Onlink;
                }
            }
            _ => {}
        }
    }
    (!is_automatic).then(|| bytes_of(&route))
}
