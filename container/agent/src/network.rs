//! Gives the guest's interfaces the names, addresses and routes of the engine's.

use std::{fs, io};

use container_protocol::Interface;
use container_protocol::netlink::{CREATE, Netlink, attribute};

use crate::error::{Answer, During};

/// `NLM_F_CREATE | NLM_F_APPEND`, since each network may bring a default route.
const APPEND: u16 = 0xc00;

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
    let index = index.to_ne_bytes();
    for (kind, bodies) in [
        (libc::RTM_NEWADDR, &interface.addresses),
        (libc::RTM_NEWNEIGH, &interface.neighbours),
    ] {
        for body in bodies {
            netlink.change(kind, CREATE, &[&body[..4], &index, &body[8..]].concat())?;
        }
    }
    for body in &interface.routes {
        let route = [&body[..], &attribute(libc::RTA_OIF, &index)].concat();
        match netlink.change(libc::RTM_NEWROUTE, APPEND, &route) {
            // The kernel has made it, with the address.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => added?,
        }
    }
    Ok(())
}
