//! The signer's half of the protocol in [`wire`].

use std::io::{self, BufReader};

use super::{Client, Protocol};
use crate::Signer;
use crate::wire::{self, Entry, KeyKind, LIST, LIST_ALL, Refusal, Request};

pub(super) const PROTOCOL: Protocol = Protocol {
    name: "pkcs11",
    // Each locks some stack against swap, and the module connects again when it needs to.
    most_clients: 128,
    answer,
};

fn answer(signer: &Signer, client: &Client) -> io::Result<()> {
    let mut requests = BufReader::new(&client.stream);
    loop {
        if requests.buffer().is_empty() {
            client.wait_for_request()?;
        }
        let (kind, body) = wire::receive(&mut requests)?;
        client.mark_served();
        let reply = match (kind, Request::decode(kind, &body)) {
            (LIST, _) => Ok(first_listing(signer)),
            (LIST_ALL, _) => Ok(signer.entries().iter().flat_map(Entry::encode).collect()),
            (_, Some(request)) => signer.sign_for(&request, Some(&client.caller)),
            _ => Err(Refusal::Malformed),
        };
        match reply {
            Ok(body) => wire::send(&client.stream, 0, &body)?,
            Err(refusal) => wire::send(&client.stream, refusal as u8, &[])?,
        }
    }
}

/// The first module would take any other kind of key for P-256.
fn first_listing(signer: &Signer) -> Vec<u8> {
    let current = signer.entries().into_iter().filter(|it| !it.is_retired);
    let known = current.filter(|it| matches!(it.key.kind(), KeyKind::Rsa | KeyKind::P256));
    known.flat_map(|it| it.key.encode()).collect()
}
