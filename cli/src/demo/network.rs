//! A private network for the demo, so that it needs no root and touches none of the host's.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use crate::sys::{InterfaceSetting, configure_interface};

/// Moves this process, which must have one thread, to a network namespace that it may configure.
pub fn isolate() -> Result<()> {
    if unshare(CloneFlags::CLONE_NEWNET).is_ok() {
        return Ok(());
    }
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)
        .map_err(io::Error::from)
        .and_then(|()| fs::write("/proc/self/setgroups", "deny"))
        .and_then(|()| fs::write("/proc/self/uid_map", format!("0 {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {group} 1")))
        .context("this user cannot make a network namespace")
}

pub fn check_tap_driver() -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    tun.map(drop).context("cannot open /dev/net/tun")
}

/// Gives the interface `name` an address in a /24, and brings it up.
pub fn configure(name: &str, address: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let sockaddr = |ip: [u8; 4]| [libc::AF_INET.to_le_bytes(), ip].concat();
    for (setting, value) in [
        (InterfaceSetting::Address, sockaddr(address.octets())),
        (InterfaceSetting::Netmask, sockaddr([255, 255, 255, 0])),
        (InterfaceSetting::Flags, libc::IFF_UP.to_le_bytes().into()),
    ] {
        configure_interface(&socket, name, setting, &value)?;
    }
    Ok(())
}
