//! Carries questions for Docker's resolver from the guest's loopback to that of the host's side.
//!
//! The agent connects to [`RESOLVER_PORT`] for each, and sends a [`Transport`]. For UDP one message
//! then goes each way. For TCP the connection's bytes follow.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use serde::{Deserialize, Serialize};

/// Where Docker tells a container to ask for names.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53);
/// The host's vsock port for it.
pub const RESOLVER_PORT: u32 = 1025;

/// How a question came.
#[derive(Debug, Serialize, Deserialize)]
pub enum Transport {
    /// With the question.
    Udp(Vec<u8>),
    #[allow(missing_docs)]
    Tcp,
}

/// Copies each to the other, until both have ended.
pub fn join(tcp: &TcpStream, vsock: &UnixStream) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    fn pass(mut from: impl Read, mut to: impl Write, end: impl FnOnce() -> io::Result<()>) {
        // Either side may close at any time.
        let _ = io::copy(&mut from, &mut to);
        let _ = end();
    }
    thread::scope(|scope| {
        let onward = || pass(tcp, vsock, || vsock.shutdown(Shutdown::Write));
        thread::Builder::new().spawn_scoped(scope, onward)?;
        pass(vsock, tcp, || tcp.shutdown(Shutdown::Write));
        Ok(())
    })
}
