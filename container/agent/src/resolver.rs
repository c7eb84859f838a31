//! Stands in for Docker's resolver on the guest's loopback.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread;

use container_protocol::relay::{self, RESOLVER, RESOLVER_PORT, Transport};
use container_protocol::{receive, send};

use crate::sys;

pub fn start() -> io::Result<()> {
    let (udp, tcp) = (
        Arc::new(UdpSocket::bind(RESOLVER)?),
        TcpListener::bind(RESOLVER)?,
    );
    thread::Builder::new().spawn(move || {
        let mut buffer = [0; 4096];
        loop {
            let Ok((len, asker)) = udp.recv_from(&mut buffer) else {
                continue;
            };
            let (udp, question) = (Arc::clone(&udp), Transport::Udp(buffer[..len].into()));
            aside(move || {
                let host = sys::connect_to_host(RESOLVER_PORT)?;
                let answer: Vec<u8> = send(&host, &question).and_then(|()| receive(&host))?;
                udp.send_to(&answer, asker).map(drop)
            });
        }
    })?;
    thread::Builder::new().spawn(move || {
        for asker in tcp.incoming().flatten() {
            aside(move || {
                let host = sys::connect_to_host(RESOLVER_PORT)?;
                send(&host, &Transport::Tcp).and_then(|()| relay::join(&asker, &host))
            });
        }
    })?;
    Ok(())
}

/// Whoever gets no answer asks again.
fn aside(work: impl FnOnce() -> io::Result<()> + Send + 'static) {
    let _ = thread::Builder::new().spawn(work);
}
