//! A private network for the demo, so that it needs no root and touches none of the host's.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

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
    for (request, value) in [
        (libc::SIOCSIFADDR, sockaddr(address.octets())),
        (libc::SIOCSIFNETMASK, sockaddr([255, 255, 255, 0])),
        (libc::SIOCSIFFLAGS, libc::IFF_UP.to_le_bytes().into()),
    ] {
        // A `struct ifreq`: the name, then the value.
        let mut ifreq = [0; size_of::<libc::ifreq>()];
        ifreq[..name.len()].copy_from_slice(name.as_bytes());
        ifreq[libc::IFNAMSIZ..][..value.len()].copy_from_slice(&value);
        #[allow(unsafe_code)]
        // SAFETY: each of these requests reads one `ifreq`.
        if unsafe { libc::ioctl(socket.as_raw_fd(), request, ifreq.as_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
