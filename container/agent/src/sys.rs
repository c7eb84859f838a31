//! The system calls that `rustix` has no safe form of.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use container_protocol::{Instruction, PORT};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

type Call = unsafe extern "C" fn(i32, *const libc::sockaddr, libc::socklen_t) -> i32;

fn checked(result: i32) -> io::Result<()> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn vsock(cid: u32, port: u32, bind_or_connect: Call) -> io::Result<OwnedFd> {
    let family = AddressFamily::VSOCK;
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // A `struct sockaddr_vm`.
    let address = [family.as_raw().into(), port, cid, 0];
    // SAFETY: either call reads the 16 bytes of `address`.
    checked(unsafe { bind_or_connect(socket.as_raw_fd(), address.as_ptr().cast(), 16) })?;
    Ok(socket)
}

/// A vsock stream, in the type that has the same calls.
pub fn connect_to_host(port: u32) -> io::Result<UnixStream> {
    vsock(libc::VMADDR_CID_HOST, port, libc::connect).map(Into::into)
}

pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let socket = vsock(libc::VMADDR_CID_ANY, PORT, libc::bind)?;
        net::listen(&socket, 1024)?;
        Ok(Self(socket))
    }

    /// The next connection from the host. Those from inside the guest are dropped.
    pub fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let socket = net::accept_with(&self.0, SocketFlags::CLOEXEC)?;
            let (mut peer, mut len) = ([0_u32; 4], 16);
            let (fd, address) = (socket.as_raw_fd(), peer.as_mut_ptr().cast());
            // SAFETY: the call writes at most `len` bytes, which `peer` has.
            let named = unsafe { libc::getpeername(fd, address, &raw mut len) };
            if named == 0 && peer[2] == libc::VMADDR_CID_HOST {
                return Ok(socket.into());
            }
        }
    }
}

/// Gives this thread new `namespaces`.
pub fn unshare(namespaces: i32) -> io::Result<()> {
    // SAFETY: it takes a number, and the descriptors stay shared.
    checked(unsafe { libc::unshare(namespaces & !libc::CLONE_FILES) })
}

/// Sends any signal, also a real-time one. The process may have ended.
pub fn signal(process: &OwnedFd, number: i32) {
    // SAFETY: with no `siginfo_t`, the call takes only numbers.
    unsafe {
        libc::syscall(
            libc::SYS_pidfd_send_signal,
            process.as_raw_fd(),
            number,
            0_usize,
            0,
        )
    };
}

/// Has the kernel reap this process's children.
pub fn leave_no_zombies() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Filters this thread's system calls from now on.
pub fn filter_calls(filter: &[Instruction]) -> io::Result<()> {
    let convert = |&(code, jt, jf, k): &Instruction| libc::sock_filter { code, jt, jf, k };
    let mut filter: Vec<_> = filter.iter().map(convert).collect();
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(io::Error::other)?,
        filter: filter.as_mut_ptr(),
    };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the call reads `program` and the `len` instructions that it points to.
    checked(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })
}

pub fn set_limit(resource: u32, soft: u64, hard: u64) -> io::Result<()> {
    let limit = libc::rlimit {
        rlim_cur: soft,
        rlim_max: hard,
    };
    // SAFETY: the call reads one `rlimit`.
    checked(unsafe { libc::setrlimit(resource, &raw const limit) })
}

/// For the requests that take no more than three 64-bit numbers, by their address.
fn control(file: &File, request: libc::c_ulong, mut numbers: [u64; 3]) -> io::Result<()> {
    // SAFETY: each request below reads or writes only such numbers.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), request, numbers.as_mut_ptr()) })
}

/// Frees `len` bytes of a disk.
pub fn discard(disk: &File, start: u64, len: u64) -> io::Result<()> {
    const BLKDISCARD: libc::c_ulong = 0x1277;
    control(disk, BLKDISCARD, [start, len, 0])
}

/// Frees those among `len` bytes of its disk that a file system does not use.
pub fn trim(folder: &File, start: u64, len: u64) -> io::Result<()> {
    const FITRIM: libc::c_ulong = 0xC018_5879;
    control(folder, FITRIM, [start, len, 0])
}

/// Makes a mounted ext4 larger.
pub fn resize(folder: &File, blocks: u64) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;
    control(folder, EXT4_IOC_RESIZE_FS, [blocks, 0, 0])
}

/// Writes out a file system and its journal, and holds up all further writes.
pub fn freeze(folder: &File) -> io::Result<()> {
    const FIFREEZE: libc::c_ulong = 0xC004_5877;
    control(folder, FIFREEZE, [0; 3])
}
