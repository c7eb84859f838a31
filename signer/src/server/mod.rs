//! Answers clients, each on a thread of its own, which holds no key while it waits for them.

mod access;
mod agent;
mod native;

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use memory_backend::Spinner;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use parking_lot::Mutex;

use crate::Signer;
use crate::store::Caller;
pub use access::Access;

/// What is spoken on a socket.
struct Protocol {
    /// In the log.
    name: &'static str,
    /// Past this many, the one that has gone longest with no request is cut off.
    most_clients: usize,
    /// Returns when the client has gone.
    answer: fn(&Signer, &Client) -> io::Result<()>,
}

struct Client {
    stream: UnixStream,
    caller: Caller,
    served_at: Mutex<Instant>,
    spinner: Mutex<Spinner>,
}

/// Serves the PKCS#11 module on `listener`, which must block, for ever.
pub fn serve(signer: &Arc<Signer>, listener: &UnixListener) -> ! {
    accept_all(signer, listener, &native::PROTOCOL)
}

/// The same for clients of an ssh-agent.
pub fn serve_agent(signer: &Arc<Signer>, listener: &UnixListener) -> ! {
    accept_all(signer, listener, &agent::PROTOCOL)
}

fn accept_all(signer: &Arc<Signer>, listener: &UnixListener, protocol: &Protocol) -> ! {
    let mut clients: Vec<Weak<Client>> = Vec::new();
    loop {
        let Ok(client) = Client::accept(listener, protocol).map(Arc::new) else {
            // Out of descriptors, or interrupted.
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() >= protocol.most_clients {
            clients.sort_by_cached_key(|client| client.upgrade().map(|c| *c.served_at.lock()));
            let idlest = clients.remove(0).upgrade();
            drop(idlest.map(|client| client.stream.shutdown(Shutdown::Both)));
        }
        clients.push(Arc::downgrade(&client));
        let (signer, answer) = (Arc::clone(signer), protocol.answer);
        let thread = thread::Builder::new().name("client".into());
        if let Err(error) = thread.spawn(move || answer(&signer, &client)) {
            tracing::warn!("cannot serve a client: {error}");
        }
    }
}

impl Client {
    fn accept(listener: &UnixListener, protocol: &Protocol) -> io::Result<Self> {
        let (stream, _) = listener.accept()?;
        let peer = getsockopt(&stream, sockopt::PeerCredentials)?;
        Ok(Self {
            stream,
            caller: Caller {
                via: protocol.name,
                uid: peer.uid(),
                gid: peer.gid(),
                pid: peer.pid(),
            },
            served_at: Mutex::new(Instant::now()),
            spinner: Mutex::default(),
        })
    }

    /// A thread that waited in `read` would also be woken, for nothing, when its last reply is read.
    fn wait_for_request(&self) -> io::Result<()> {
        let look = |timeout| {
            let mut wanted = [PollFd::new(self.stream.as_fd(), PollFlags::POLLIN)];
            match poll(&mut wanted, timeout) {
                Ok(0) | Err(Errno::EINTR) => Ok(None),
                ready => Ok(ready.map(Some)?),
            }
        };
        match self.spinner.lock().find(|| look(PollTimeout::ZERO))? {
            Some(_) => Ok(()),
            None => look(PollTimeout::NONE).map(drop),
        }
    }

    fn mark_served(&self) {
        *self.served_at.lock() = Instant::now();
    }
}
