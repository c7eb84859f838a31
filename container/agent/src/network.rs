//! Makes the guest's network the same as the engine's namespace.

use std::{fs, io};

use container_protocol::netlink::Netlink;
use container_protocol::{Interface, LOOPBACK, Network};

use crate::error::{Answer, During};
use crate::resolver;

pub fn configure(network: &Network) -> Answer<()> {
    let netlink = Netlink::open().during("open netlink")?;
    let interfaces = || network.interfaces.iter();
    // One's present name may be the one that another should have.
    let set_aside = |it: &Interface| netlink.rename(it.index, &format!("new{}", it.index));
    interfaces()
        .try_for_each(set_aside)
        .and_then(|()| interfaces().try_for_each(|it| netlink.rename(it.index, &it.name)))
        .during("name the interfaces")?;
    for (name, value) in &network.sysctls {
        match fs::write(format!("/proc/sys/{name}"), value) {
            // The host has another kernel.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            set => set.during(format_args!("copy the sysctl {name}"))?,
        }
    }
    netlink
        .bring_up(LOOPBACK, 65536)
        .and_then(|()| interfaces().try_for_each(|it| netlink.bring_up(it.index, it.mtu)))
        .during("bring up the interfaces")?;
    let indexes = interfaces().map(|it| it.index).chain([LOOPBACK]);
    (network.tables)
        .write(&netlink, &indexes.map(|index| (index, index)).collect())
        .during("copy the addresses and routes")?;
    match network.has_resolver {
        true => resolver::start().during("stand in for the engine's resolver"),
        false => Ok(()),
    }
}
