//! The system calls that `nix` has no safe form of.
#![allow(unsafe_code)]

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// The child gets SIGTERM when the thread that starts it ends.
pub fn terminate_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
}

#[derive(Clone, Copy)]
pub enum InterfaceSetting {
    Address,
    Netmask,
    Flags,
}

/// Changes a setting of the network interface `name`.
pub fn configure_interface(
    socket: &UdpSocket,
    name: &str,
    setting: InterfaceSetting,
    value: &[u8],
) -> io::Result<()> {
    let request = match setting {
        InterfaceSetting::Address => libc::SIOCSIFADDR,
        InterfaceSetting::Netmask => libc::SIOCSIFNETMASK,
        InterfaceSetting::Flags => libc::SIOCSIFFLAGS,
    };
    // A `struct ifreq`: the name, then the value.
    let mut ifreq = [0; size_of::<libc::ifreq>()];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    ifreq[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: each of these requests reads one `ifreq`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), request, ifreq.as_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
