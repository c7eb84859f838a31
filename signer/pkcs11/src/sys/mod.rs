//! The system calls that the standard library lacks, and the pointers of C.
#![allow(unsafe_code)]

pub mod pointers;

use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;

/// Whether the program is set-user-ID or the like, and so must not trust its environment.
pub fn is_privileged() -> bool {
    // SAFETY: it takes any number.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Whether the program has loaded libp11's engine for OpenSSL.
pub fn has_libp11_engine() -> bool {
    // SAFETY: the names are strings, nothing is loaded, and the handle is closed once.
    unsafe {
        let library = libc::dlopen(c"pkcs11.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return false;
        }
        let is_an_engine = !libc::dlsym(library, c"bind_engine".as_ptr()).is_null();
        libc::dlclose(library);
        is_an_engine
    }
}

/// Connects to the host. For reads and writes, any stream socket will pass for a Unix one.
pub fn connect_vsock(port: u32) -> io::Result<UnixStream> {
    let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC;
    // SAFETY: it takes any numbers, and the descriptor that it makes is new.
    let stream = unsafe { UnixStream::from_raw_fd(check(libc::socket(libc::AF_VSOCK, kind, 0))?) };
    // SAFETY: all zeros is a `sockaddr_vm`.
    let mut address: libc::sockaddr_vm = unsafe { std::mem::zeroed() };
    address.svm_family = libc::AF_VSOCK.try_into().map_err(io::Error::other)?;
    (address.svm_cid, address.svm_port) = (libc::VMADDR_CID_HOST, port);
    let len = size_of_val(&address).try_into().map_err(io::Error::other)?;
    // SAFETY: the address is as long as is said.
    check(unsafe { libc::connect(stream.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(stream)
}

/// Waits for input, or for a signal. A thread that waited in `read` would also be woken, for
/// nothing, when its request is read.
pub fn wait_for_input(stream: &UnixStream, seconds: u16) -> io::Result<()> {
    let mut wanted = libc::pollfd {
        fd: stream.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: it is an array of one.
    match check(unsafe { libc::poll(&mut wanted, 1, 1000 * i32::from(seconds)) }) {
        Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}
