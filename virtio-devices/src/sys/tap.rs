//! The ioctls of a tap.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Attaches `tun` to the tap `name`, whose frames then come behind `header` bytes.
pub(crate) fn attach(tun: &File, name: &str, header: usize) -> io::Result<()> {
    // A `struct ifreq`: the name, then a union that starts with 16 bits of flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).to_le_bytes();
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags[..2]);
    let fd = tun.as_raw_fd();
    let header = libc::c_int::try_from(header).map_err(io::Error::other)?;
    // SAFETY: the requests take one `ifreq`, one `int` and a number. The last clears the offloads
    // that an earlier user of the tap may have left on.
    let failed = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, request.as_mut_ptr()) < 0
            || libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header) < 0
            || libc::ioctl(fd, libc::TUNSETOFFLOAD, 0) < 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// It does nothing to a file that is no tap.
pub(crate) fn set_offloads(tap: &File, flags: libc::c_uint) {
    let flags = libc::c_ulong::from(flags);
    // SAFETY: the request takes a number.
    unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, flags) };
}
