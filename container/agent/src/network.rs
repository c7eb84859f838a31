//! Gives the guest's interfaces the names, addresses and routes of the engine's.

use std::{fs, io};

use container_protocol::Interface;
use container_protocol::netlink::Netlink;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, Parseable};
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::neighbour::NeighbourMessage;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};

use crate::error::{Answer, During};

pub fn configure(interfaces: &[Interface]) -> Answer<()> {
    let netlink = Netlink::open().during("open netlink")?;
    netlink.bring_up(1, 65536).during("bring up loopback")?;
    // One's present name may be the one that another should have.
    let set_aside = |number| {
        let index = fs::read_to_string(format!("/sys/class/net/eth{number}/ifindex"))?;
        let index = index.trim().parse().map_err(io::Error::other)?;
        netlink.rename(index, &format!("new{number}"))?;
        Ok(index)
    };
    let indexes: io::Result<Vec<u32>> = (0..interfaces.len()).map(set_aside).collect();
    for (interface, index) in interfaces.iter().zip(indexes.during("find an interface")?) {
        let name = &interface.name;
        copy(&netlink, interface, index).during(format_args!("set up the interface {name}"))?;
    }
    Ok(())
}

fn copy(netlink: &Netlink, interface: &Interface, index: u32) -> io::Result<()> {
    netlink.rename(index, &interface.name)?;
    netlink.bring_up(index, interface.mtu)?;
    for bytes in &interface.addresses {
        let mut address = AddressMessage::parse(bytes).map_err(io::Error::other)?;
        address.header.index = index;
        netlink.change(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_EXCL, &address)?;
    }
    for bytes in &interface.neighbours {
        let mut neighbour = NeighbourMessage::parse(bytes).map_err(io::Error::other)?;
        neighbour.header.ifindex = index;
        netlink.change(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_EXCL, &neighbour)?;
    }
    for bytes in &interface.routes {
        let mut route = RouteMessage::parse(bytes).map_err(io::Error::other)?;
        route.attributes.push(RouteAttribute::Oif(index));
        // Each network may bring a default route.
        match netlink.change(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_APPEND, &route) {
            // The kernel has made it, with the address.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => added?,
        }
    }
    Ok(())
}
