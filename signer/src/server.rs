//! Answers clients, each on a thread of its own, which holds no key while it waits for them.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Signer;
use crate::wire::{self, LIST, PublicKey, Refusal, Request, SIGN};

/// Each locks some stack against swap. Past this many, the one that has gone longest with no request
/// is cut off, and the module connects again when it needs to.
const MOST_CLIENTS: usize = 128;

struct Client {
    stream: UnixStream,
    served_at: Mutex<Instant>,
}

/// Serves `listener`, which must block, for ever.
pub fn serve(signer: &Arc<Signer>, listener: &UnixListener) -> ! {
    let mut clients: Vec<Weak<Client>> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept() else {
            // Out of descriptors, or interrupted.
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() >= MOST_CLIENTS {
            clients.sort_by_cached_key(|client| client.upgrade().map(|c| *c.served_at.lock()));
            let idlest = clients.remove(0).upgrade();
            drop(idlest.map(|client| client.stream.shutdown(Shutdown::Both)));
        }
        let served_at = Mutex::new(Instant::now());
        let (client, signer) = (Arc::new(Client { stream, served_at }), Arc::clone(signer));
        clients.push(Arc::downgrade(&client));
        let thread = thread::Builder::new().name("client".into());
        if let Err(error) = thread.spawn(move || answer_requests(&signer, &client)) {
            tracing::warn!("cannot serve a client: {error}");
        }
    }
}

fn answer_requests(signer: &Signer, client: &Client) -> std::io::Result<()> {
    let mut requests = BufReader::new(&client.stream);
    loop {
        let (kind, body) = wire::receive(&mut requests)?;
        *client.served_at.lock() = Instant::now();
        let reply = match (kind, Request::decode(&body)) {
            (LIST, _) => Ok(signer.keys().flat_map(PublicKey::encode).collect()),
            (SIGN, Some(request)) => signer.sign(&request),
            _ => Err(Refusal::Malformed),
        };
        match reply {
            Ok(body) => wire::send(&client.stream, 0, &body)?,
            Err(refusal) => wire::send(&client.stream, refusal as u8, &[])?,
        }
    }
}
