//! The system calls that `nix` has no safe form of.
#![allow(unsafe_code)]

use std::io::{self, PipeWriter};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

/// The child gets SIGTERM when the thread that starts it ends.
pub fn terminate_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
}

/// Runs `work` in a copy of this process that is no child of it, and has only the standard streams and
/// `pipe`. The caller must have one thread.
pub fn in_an_orphan(pipe: PipeWriter, work: impl FnOnce(&PipeWriter)) -> io::Result<()> {
    // SAFETY: the only thread is this one, so the copy has no lock that another holds.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        // With SIGCHLD ignored there is no status, but it still waits.
        let _ = waitpid(child, None);
        return Ok(());
    }
    // SAFETY: as above.
    if let Ok(ForkResult::Child) = unsafe { fork() } {
        let kept = pipe.as_raw_fd().cast_unsigned();
        // SAFETY: what owns the other descriptors is never used or dropped in this process.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
            libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        }
        let _ = catch_unwind(AssertUnwindSafe(|| work(&pipe)));
    }
    // SAFETY: it runs none of the first process's handlers.
    unsafe { libc::_exit(0) }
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
