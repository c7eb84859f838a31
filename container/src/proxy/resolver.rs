//! Puts the guest's questions to Docker's resolver, which only this network namespace can reach.

use std::io;
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use container_protocol::relay::{self, RESOLVER, Transport};
use container_protocol::{receive, send};

/// Docker gives each of three servers four seconds.
const PATIENCE: Duration = Duration::from_secs(15);
/// A guest cannot make the host start more threads than this.
const MOST_AT_ONCE: usize = 256;

pub(super) fn serve(listener: &UnixListener) {
    let open = Arc::new(());
    for guest in listener.incoming().flatten() {
        let counted = Arc::clone(&open);
        // Whoever gets no answer asks again.
        if Arc::strong_count(&open) <= MOST_AT_ONCE {
            let _ = thread::Builder::new().spawn(move || (ask(&guest), drop(counted)));
        }
    }
}

fn ask(guest: &UnixStream) -> io::Result<()> {
    let Transport::Udp(question) = receive(guest)? else {
        return relay::join(&TcpStream::connect(RESOLVER)?, guest);
    };
    let (socket, mut answer) = (UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?, vec![0; 1 << 16]);
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(RESOLVER)?;
    let len = socket
        .send(&question)
        .and_then(|_| socket.recv(&mut answer))?;
    send(guest, &&answer[..len])
}
