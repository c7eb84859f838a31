//! The module's state: the keys that it has heard of, and its sessions.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::*;
use crate::wire::{self, Hash, PublicKey, Refusal, Request, Scheme};
use crate::{client, objects};

static TOKEN: Mutex<Token> = Mutex::new(Token {
    process: None,
    keys: Vec::new(),
    sessions: BTreeMap::new(),
    last_session: 0,
});

pub struct Token {
    /// The one that has called `C_Initialize`.
    pub process: Option<u32>,
    /// It only grows, so handles stay good. Key n has the private handle 2n + 1, and the public after it.
    keys: Vec<PublicKey>,
    pub sessions: BTreeMap<Word, Session>,
    last_session: Word,
}

#[derive(Default)]
pub struct Session {
    pub flags: Word,
    /// What a search has still to hand out.
    pub found: Option<Vec<Word>>,
    pub signing: Option<Signing>,
}

pub struct Signing {
    pub key: PublicKey,
    scheme: Scheme,
    hash_first: Option<Hash>,
    data: Vec<u8>,
}

pub fn any_token() -> MutexGuard<'static, Token> {
    TOKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Never hold it while asking the signer.
pub fn token() -> Outcome<MutexGuard<'static, Token>> {
    (Some(any_token()).filter(|token| token.process.is_some())).ok_or(CKR_CRYPTOKI_NOT_INITIALIZED)
}

/// Asks the signer for its keys. Returns whether it has ever told any: a signer that is away for a
/// moment must not look like a token that has gone.
pub fn refresh() -> Outcome<bool> {
    drop(token()?);
    let listed = client::ask(wire::LIST, &[]).and_then(|(_, body)| PublicKey::decode_all(&body));
    let mut token = token()?;
    for key in listed.unwrap_or_default() {
        if !token.keys.contains(&key) {
            // A label that has passed to a new key finds only that one.
            let same_label = token.keys.iter_mut().filter(|old| old.label == key.label);
            same_label.for_each(|old| old.label.clear());
            token.keys.push(key);
        }
    }
    Ok(!token.keys.is_empty())
}

/// The same, but asks only if it knows of none.
pub fn is_present() -> Outcome<bool> {
    let knows_some = !token()?.keys.is_empty();
    Ok(knows_some || refresh()?)
}

impl Token {
    pub fn open_session(&mut self, flags: Word) -> Word {
        self.last_session += 1;
        self.sessions.entry(self.last_session).or_default().flags = flags;
        self.last_session
    }

    pub fn session(&mut self, handle: Word) -> Outcome<&mut Session> {
        (self.sessions.get_mut(&handle)).ok_or(CKR_SESSION_HANDLE_INVALID)
    }

    /// A key, and whether `handle` is its private half.
    pub fn object(&self, handle: Word) -> Option<(&PublicKey, bool)> {
        Some((self.keys.get(handle.checked_sub(1)? / 2)?, handle % 2 == 1))
    }

    /// The objects that have all of the attributes of `template`.
    pub fn find(&self, template: &[(Word, &[u8])]) -> Vec<Word> {
        let matches = |(key, is_private)| {
            let has = |&(kind, value): &(Word, &[u8])| {
                objects::attribute(key, is_private, kind).is_ok_and(|own| own == value)
            };
            template.iter().all(has)
        };
        let handles = 1..=2 * self.keys.len();
        handles
            .filter(|&handle| self.object(handle).is_some_and(matches))
            .collect()
    }
}

impl Signing {
    pub fn new(key: &PublicKey, mechanism: Word, parameters: &[u8]) -> Outcome<Self> {
        let (family, hash_first) = objects::mechanism(mechanism)?;
        if key.is_rsa() == (family == objects::Family::Ecdsa) {
            return Err(CKR_KEY_TYPE_INCONSISTENT);
        }
        Ok(Self {
            key: key.clone(),
            scheme: objects::scheme(family, parameters).ok_or(CKR_MECHANISM_PARAM_INVALID)?,
            hash_first,
            data: Vec::new(),
        })
    }

    pub fn add(mut self, data: &[u8]) -> Outcome<Self> {
        if self.data.len() + data.len() > wire::LONGEST_DATA {
            client::report(
                "the signer hashes at most 1 MiB: hash the data first, and sign the digest",
            );
            return Err(CKR_DATA_LEN_RANGE);
        }
        self.data.extend(data);
        Ok(self)
    }

    pub fn finish(self) -> Outcome<Vec<u8>> {
        let request = Request {
            id: &self.key.id,
            scheme: self.scheme,
            hash_first: self.hash_first,
            data: &self.data,
        };
        match client::ask(wire::SIGN, &request.encode()).ok_or(CKR_DEVICE_ERROR)? {
            (0, signature) if signature.len() == self.key.signature_len() => Ok(signature),
            (code, _) if code == Refusal::Length as u8 => Err(CKR_DATA_LEN_RANGE),
            (code, _) if code == Refusal::NoSuchKey as u8 => Err(CKR_KEY_HANDLE_INVALID),
            (code, _) if code == Refusal::Locked as u8 => {
                client::report("the signer is locked");
                Err(CKR_DEVICE_ERROR)
            }
            _ => Err(CKR_FUNCTION_FAILED),
        }
    }
}
