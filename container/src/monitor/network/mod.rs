//! Joins the VM to the network namespace that the engine has made.
//!
//! Each interface there gets a tap, and traffic control passes every frame from one to the other.
//! The guest takes the interface's addresses and routes, so nothing outside can tell the difference.

mod filters;
mod sysctls;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

use container_protocol::netlink::Netlink;
use container_protocol::relay::RESOLVER;
use container_protocol::{Interface, LOOPBACK, Tables};
use netlink_packet_core::{DecodeError, Emitable, NlasIterator, parse_string, parse_u32};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};
use vmm::{Mac, NetConfig};

use crate::error::{During, Result, refuse};
use filters::{Filters, HOSTS_PORTS};

/// Keeps other VMs out of this network namespace until it is dropped: an abstract socket's name is
/// unique in one, and ends with its process.
pub(super) fn claim() -> Result<UnixDatagram> {
    let name = SocketAddr::from_abstract_name("cryptvmm-oci");
    match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => refuse(
            "another container's VM has this network namespace, and two VMs cannot share one. Put both \
             containers in a pod.",
        ),
        bound => bound.during("claim the network namespace"),
    }
}

/// The engine's interfaces. Dropping it gives their traffic back to them.
pub(super) struct Network {
    netlink: Netlink,
    links: Vec<Link>,
    /// Docker's resolver asks other servers from this namespace, so their answers must stay in it.
    has_resolver: bool,
    filters: Vec<Filters>,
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

fn has_resolver() -> bool {
    let address = format!(": {:08X}:", u32::from_ne_bytes(RESOLVER.ip().octets()));
    fs::read_to_string("/proc/thread-self/net/udp").is_ok_and(|all| all.contains(&address))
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
            has_resolver: has_resolver(),
            filters: Vec::new(),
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

    pub(super) fn for_guest(&self) -> Result<container_protocol::Network> {
        let numbered = || self.links.iter().zip(LOOPBACK + 1..);
        let indexes = numbered().map(|(link, index)| (link.index, index));
        let tables = Tables::read(
            &self.netlink,
            &indexes.chain([(LOOPBACK, LOOPBACK)]).collect(),
        );
        let names = Vec::from_iter(self.links.iter().map(|link| &*link.name));
        let mut sysctls = sysctls::changed(&names).during("read the network's sysctls")?;
        let (first, last) = HOSTS_PORTS;
        let reserved = (
            "net/ipv4/ip_local_reserved_ports".into(),
            format!("{first}-{last}"),
        );
        sysctls.extend(self.has_resolver.then_some(reserved));
        let describe = |(link, index): (&Link, u32)| Interface {
            index,
            name: link.name.clone(),
            mtu: link.mtu,
        };
        Ok(container_protocol::Network {
            interfaces: numbered().map(describe).collect(),
            tables: tables.during("read the network's settings")?,
            sysctls,
            has_resolver: self.has_resolver,
        })
    }

    /// Call it once the taps exist.
    pub(super) fn join(&mut self) -> Result<()> {
        let all = links(&self.netlink)?;
        for (number, link) in self.links.iter().enumerate() {
            let tap = all.iter().find(|tap| tap.name == tap_name(number));
            let tap = tap.ok_or("it is gone").during("find the tap")?;
            // The host must not speak on the tap. It may have no IPv6 at all.
            let _ = fs::write(
                format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", tap.name),
                "1",
            );
            self.netlink
                .bring_up(tap.index, link.mtu)
                .during("bring up the tap")?;
            let joining = format!(
                "join {} to its tap, with the modules sch_ingress, cls_matchall, cls_u32 and act_mirred",
                link.name
            );
            for (from, to) in [(tap.index, link.index), (link.index, tap.index)] {
                let filters = Filters::redirect(&self.netlink, from, to).during(&joining)?;
                if self.has_resolver && from == link.index {
                    filters.keep_answers(&self.netlink, to).during(&joining)?;
                }
                self.filters.push(filters);
            }
        }
        if self.has_resolver {
            let (first, last) = HOSTS_PORTS;
            fs::write(
                "/proc/sys/net/ipv4/ip_local_port_range",
                format!("{first} {last}"),
            )
            .during("set aside ports for the engine's resolver")?;
        }
        Ok(())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.filters.iter().for_each(|it| it.remove(&self.netlink));
    }
}
