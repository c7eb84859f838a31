//! Joins the VM to the network namespace that the engine has made.
//!
//! Each interface there gets a tap, and traffic control passes every frame from one to the other.
//! The guest takes the interface's addresses and routes, so nothing outside can tell the difference.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use container_protocol::Interface;
use container_protocol::netlink::{CREATE, Netlink, attribute, attributes, word};
use vmm::{Mac, NetConfig};

use crate::error::{During, Result, refuse};

/// The sizes of `ifinfomsg`, and of the fixed parts of an address, a neighbour and a route.
const LINK: usize = 16;
const ADDRESS: usize = 8;
const NEIGHBOUR: usize = 12;
const ROUTE: usize = 12;
const INGRESS: u32 = 0xffff_0000;
const INGRESS_PARENT: u32 = 0xffff_fff1;
/// Our filter's priority, and every protocol.
const FILTER: u32 = (0xc0de << 16) | (3_u16.to_be() as u32);
const MATCHALL_ACTIONS: u16 = 2;
const STOLEN: u32 = 4;
const REDIRECT_TO_EGRESS: u32 = 1;
const NO_DUPLICATE_CHECK: u8 = 2;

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

fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// The fixed part of `body`, and those of its attributes that mean the same in the guest.
fn keeping(body: &[u8], fixed: usize, kinds: &[u16]) -> Vec<u8> {
    let kept = attributes(&body[fixed..]).filter(|(kind, _)| kinds.contains(kind));
    let kept = kept.flat_map(|(kind, value)| attribute(kind, value));
    body[..fixed].iter().copied().chain(kept).collect()
}

fn links(netlink: &Netlink) -> Result<Vec<Link>> {
    let read = |body: &Vec<u8>| {
        let (flags, rest) = (word(body, 8)?.cast_signed(), &body[LINK..]);
        let name = find(rest, libc::IFLA_IFNAME)?.strip_suffix(&[0])?;
        let is_ethernet = body[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
        let mac = find(rest, libc::IFLA_ADDRESS).filter(|_| is_ethernet);
        Some(Link {
            index: word(body, 4)?,
            name: String::from_utf8_lossy(name).into(),
            mtu: word(find(rest, libc::IFLA_MTU)?, 0)?,
            mac: mac.and_then(|mac| mac.try_into().ok()).map(Mac),
            is_up: flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP,
        })
    };
    let bodies = netlink
        .dump(libc::RTM_GETLINK, LINK)
        .during("list the interfaces")?;
    Ok(bodies.iter().filter_map(read).collect())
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
        let dump = |kind, fixed| {
            let mut bodies = self
                .netlink
                .dump(kind, fixed)
                .during("read the network's settings")?;
            bodies.retain(|body| [libc::AF_INET, libc::AF_INET6].contains(&body[0].into()));
            Ok::<_, crate::Error>(bodies)
        };
        let (addresses, neighbours) = (
            dump(libc::RTM_GETADDR, ADDRESS)?,
            dump(libc::RTM_GETNEIGH, NEIGHBOUR)?,
        );
        let mut routes = dump(libc::RTM_GETROUTE, ROUTE)?;
        routes.retain(|route| route[4] == libc::RT_TABLE_MAIN && route[5] != libc::RTPROT_KERNEL);
        if routes
            .iter()
            .any(|route| find(&route[ROUTE..], libc::RTA_MULTIPATH).is_some())
        {
            return refuse(
                "the network has a route with several paths, which is not copied to a VM",
            );
        }
        // A gateway must be reachable before a route can use it.
        routes.sort_by_key(|route| find(&route[ROUTE..], libc::RTA_GATEWAY).is_some());

        let describe = |link: &Link| {
            let is_its = |body: &&Vec<u8>| word(body, 4) == Some(link.index);
            let leaves_by_it = |route: &&Vec<u8>| {
                find(&route[ROUTE..], libc::RTA_OIF) == Some(&link.index.to_ne_bytes())
            };
            let is_permanent = |body: &&Vec<u8>| body[8..10] == libc::NUD_PERMANENT.to_ne_bytes();
            let neighbours = neighbours.iter().filter(is_its).filter(is_permanent);
            Interface {
                name: link.name.clone(),
                mtu: link.mtu,
                addresses: addresses
                    .iter()
                    .filter(is_its)
                    .filter_map(|it| address(it))
                    .collect(),
                neighbours: neighbours
                    .map(|it| keeping(it, NEIGHBOUR, &[libc::NDA_DST, libc::NDA_LLADDR]))
                    .collect(),
                routes: routes
                    .iter()
                    .filter(leaves_by_it)
                    .map(|it| route(it))
                    .collect(),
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

fn address(body: &[u8]) -> Option<Vec<u8>> {
    // The guest makes the same link-local address from the same MAC address.
    let is_automatic = i32::from(body[0]) == libc::AF_INET6 && body[3] == libc::RT_SCOPE_LINK;
    let mut copy = keeping(
        body,
        ADDRESS,
        &[libc::IFA_ADDRESS, libc::IFA_LOCAL, libc::IFA_BROADCAST],
    );
    copy[2] = NO_DUPLICATE_CHECK;
    (!is_automatic).then_some(copy)
}

fn route(body: &[u8]) -> Vec<u8> {
    const ON_LINK: u32 = 4;
    let kinds = [
        libc::RTA_DST,
        libc::RTA_GATEWAY,
        libc::RTA_VIA,
        libc::RTA_PRIORITY,
        libc::RTA_PREFSRC,
        libc::RTA_METRICS,
    ];
    let mut copy = keeping(body, ROUTE, &kinds);
    // The other flags report a state, and cannot be asked for.
    let flags = word(body, 8).unwrap_or(0) & ON_LINK;
    copy[8..ROUTE].copy_from_slice(&flags.to_ne_bytes());
    copy
}

/// A `struct tcmsg` for an interface's ingress queue, and the same for our filter in it.
fn queue(index: u32) -> Vec<u8> {
    [0, index, INGRESS, INGRESS_PARENT, 0]
        .map(u32::to_ne_bytes)
        .concat()
}

fn filter(index: u32) -> Vec<u8> {
    [0, index, 0, INGRESS, FILTER]
        .map(u32::to_ne_bytes)
        .concat()
}

/// Sends out of `to` all that arrives at `from`. Returns whether it had to make the queue.
fn redirect(netlink: &Netlink, from: u32, to: u32) -> io::Result<bool> {
    let named = |name: &[u8], options: &[u8]| {
        [
            attribute(libc::TCA_KIND, name),
            attribute(libc::TCA_OPTIONS, options),
        ]
        .concat()
    };
    let is_new = match netlink.change(
        libc::RTM_NEWQDISC,
        CREATE,
        &[queue(from), named(b"ingress\0", &[])].concat(),
    ) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // A monitor that was killed has left its filter.
            let _ = netlink.change(libc::RTM_DELTFILTER, 0, &filter(from));
            false
        }
        made => made.map(|()| true)?,
    };
    // A `struct tc_mirred`, as the parameters of the first action.
    let mirred = [0, 0, STOLEN, 0, 0, REDIRECT_TO_EGRESS, to]
        .map(u32::to_ne_bytes)
        .concat();
    let action = attribute(1, &named(b"mirred\0", &attribute(2, &mirred)));
    let rule = named(b"matchall\0", &attribute(MATCHALL_ACTIONS, &action));
    netlink.change(libc::RTM_NEWTFILTER, CREATE, &[filter(from), rule].concat())?;
    Ok(is_new)
}
