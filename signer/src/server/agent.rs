//! The ssh-agent protocol (draft-miller-ssh-agent). It lists keys and signs, and fails every other
//! request, so that whoever may sign cannot change the keys.
//!
//! Before `ssh` passes a connection on to a remote host, it says so on that connection, with
//! `session-bind@openssh.com` (OpenSSH's PROTOCOL.agent, section 1). From then on only the keys that
//! may be forwarded sign there.

use std::io::{self, Read, Write};
use std::thread;

use ssh_key::Mpint;
use ssh_key::encoding::Encode;
use ssh_key::public::KeyData;

use super::{Client, Protocol};
use crate::Signer;
use crate::key::openssh;
use crate::store::Caller;
use crate::wire::{DigestRequest, Entry, Hash, KeyKind, Refusal, Request, Scheme};

pub(super) const PROTOCOL: Protocol = Protocol {
    name: "ssh-agent",
    // sshd keeps a connection for as long as each login lasts, and never makes it again.
    most_clients: 4096,
    answer,
};

const FAILURE: u8 = 5;
const SUCCESS: u8 = 6;
const REQUEST_IDENTITIES: u8 = 11;
const IDENTITIES_ANSWER: u8 = 12;
const SIGN_REQUEST: u8 = 13;
const SIGN_RESPONSE: u8 = 14;
const EXTENSION: u8 = 27;
const SESSION_BIND: &[u8] = b"session-bind@openssh.com";
const RSA_SHA2_256: u32 = 2;
const RSA_SHA2_512: u32 = 4;
/// As in OpenSSH.
const LONGEST_MESSAGE: u32 = 256 << 10;

fn answer(signer: &Signer, client: &Client) -> io::Result<()> {
    let (mut stream, mut is_forwarded) = (&client.stream, false);
    loop {
        let request = receive(stream)?;
        client.mark_served();
        let reply = match request.split_first() {
            Some((&REQUEST_IDENTITIES, [])) => identities(signer),
            // On a thread that ends, so that idle clients keep no stack locked against swap.
            Some((&SIGN_REQUEST, body)) => thread::scope(|scope| {
                let work = || sign(signer, body, &client.caller, is_forwarded);
                let thread = thread::Builder::new().spawn_scoped(scope, work).ok()?;
                thread.join().ok()?
            }),
            Some((&EXTENSION, body)) => extension(body, &mut is_forwarded),
            _ => None,
        };
        // `ssh-add FILE` has sent a private key, and the program's allocator wipes it.
        drop(request);
        let reply = reply.unwrap_or_else(|| vec![FAILURE]);
        stream.write_all(&reply.encode_vec().map_err(io::Error::other)?)?;
    }
}

fn receive(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len = u32::from_be_bytes(len);
    if len > LONGEST_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len as usize];
    from.read_exact(&mut message)?;
    Ok(message)
}

/// A binding can only take rights away here, and for good. So there is no need to verify the host's
/// signature in it.
fn extension(mut body: &[u8], is_forwarded: &mut bool) -> Option<Vec<u8>> {
    next_string(&mut body).filter(|&name| name == SESSION_BIND)?;
    // The host's key, the session's identifier and that signature.
    let fields = (0..3).try_for_each(|_| next_string(&mut body).map(drop));
    let is_sound = fields.is_some() && body.len() == 1;
    // `ssh` goes on after a failure, so a binding that cannot be read counts as a forwarding.
    *is_forwarded |= !is_sound || body != [0];
    is_sound.then(|| vec![SUCCESS])
}

fn identities(signer: &Signer) -> Option<Vec<u8>> {
    let mut entries = signer.entries();
    entries.retain(|entry| !entry.is_retired && !entry.is_pss_only);
    let mut reply = vec![IDENTITIES_ANSWER];
    entries.len().encode(&mut reply).ok()?;
    for Entry { key, .. } in &entries {
        openssh::public(key)?.encode_prefixed(&mut reply).ok()?;
        key.label.encode(&mut reply).ok()?;
    }
    Some(reply)
}

fn sign(signer: &Signer, mut body: &[u8], caller: &Caller, is_forwarded: bool) -> Option<Vec<u8>> {
    let (wanted, data) = (next_string(&mut body)?, next_string(&mut body)?);
    let flags = u32::from_be_bytes(body.try_into().ok()?);
    let wanted = Some(key_in(wanted)?);
    let mut keys = signer.entries().into_iter().map(|entry| entry.key);
    let Some(key) = keys.find(|key| openssh::public(key) == wanted) else {
        signer.refuse(&[], Refusal::NoSuchKey, caller);
        return None;
    };

    let id = &key.id;
    if is_forwarded && !signer.may_be_forwarded(id) {
        signer.refuse(id, Refusal::Forwarded, caller);
        return None;
    }
    let hashed = |scheme, hash| {
        Request::Digest(DigestRequest {
            id,
            scheme,
            hash_first: Some(hash),
            data,
        })
    };
    let (name, request) = match key.kind() {
        KeyKind::Ed25519 => ("ssh-ed25519", Request::Ed25519 { id, message: data }),
        KeyKind::P256 => ("ecdsa-sha2-nistp256", hashed(Scheme::Ecdsa, Hash::Sha256)),
        KeyKind::P384 => ("ecdsa-sha2-nistp384", hashed(Scheme::Ecdsa, Hash::Sha384)),
        KeyKind::Rsa if flags & RSA_SHA2_256 != 0 => {
            ("rsa-sha2-256", hashed(Scheme::Pkcs1, Hash::Sha256))
        }
        KeyKind::Rsa if flags & RSA_SHA2_512 != 0 => {
            ("rsa-sha2-512", hashed(Scheme::Pkcs1, Hash::Sha512))
        }
        // With no flag, it asks for SHA-1.
        KeyKind::Rsa => {
            signer.refuse(id, Refusal::WrongKind, caller);
            return None;
        }
    };
    let mut signature = signer.sign_for(&request, Some(caller)).ok()?;
    if matches!(key.kind(), KeyKind::P256 | KeyKind::P384) {
        // RFC 5656, 3.1.2.
        let (r, s) = signature.split_at(signature.len() / 2);
        let number = |bytes| Mpint::from_bytes(bytes).ok()?.encode_vec().ok();
        signature = [number(r)?, number(s)?].concat();
    }
    let named = [name.encode_vec().ok()?, signature.encode_vec().ok()?].concat();
    Some([vec![SIGN_RESPONSE], named.encode_vec().ok()?].concat())
}

/// An sshd with a `HostCertificate` names its key by that.
fn key_in(blob: &[u8]) -> Option<KeyData> {
    match ssh_key::Certificate::from_bytes(blob) {
        Ok(certificate) => Some(certificate.public_key().clone()),
        Err(_) => Some(ssh_key::PublicKey::from_bytes(blob).ok()?.into()),
    }
}

/// RFC 4251, 5.
fn next_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (string, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    *bytes = rest;
    Some(string)
}
