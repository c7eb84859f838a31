//! The module's state: the objects that it has heard of, and its sessions.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cryptoki_sys::*;

use crate::mechanisms::Signing;
use crate::objects::Object;
use crate::wire::{self, Entry, KeyKind, PublicKey};
use crate::{Outcome, client, sys};

static TOKEN: Mutex<Token> = Mutex::new(Token {
    process: None,
    listed: None,
    objects: Vec::new(),
    sessions: BTreeMap::new(),
    last_session: 0,
    is_logged_in: false,
});

pub struct Token {
    /// The one that has called `C_Initialize`.
    pub process: Option<u32>,
    /// The signer's latest answer.
    listed: Option<Vec<Entry>>,
    /// It only grows, so handles stay good. The first has the handle 1.
    objects: Vec<Object>,
    sessions: BTreeMap<CK_SESSION_HANDLE, Session>,
    last_session: CK_SESSION_HANDLE,
    /// It is only reported: nothing needs a login.
    pub is_logged_in: bool,
}

#[derive(Default)]
pub struct Session {
    pub flags: CK_FLAGS,
    /// What a search has still to hand out.
    pub found: Option<Vec<CK_OBJECT_HANDLE>>,
    pub signing: Option<Signing>,
}

/// Whether or not the module is initialised.
pub fn any_token() -> MutexGuard<'static, Token> {
    TOKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Never hold it while asking the signer.
pub fn token() -> Outcome<MutexGuard<'static, Token>> {
    let token = Some(any_token()).filter(|token| token.process.is_some());
    token.ok_or(CKR_CRYPTOKI_NOT_INITIALIZED)
}

/// Asks the signer for its keys. Returns whether it has ever answered: a signer that is away for a
/// moment must not look like a token that has gone.
pub fn refresh() -> Outcome<bool> {
    drop(token()?);
    let listed = list();
    let mut token = token()?;
    if let Some(entries) = listed.filter(|new| token.listed.as_ref() != Some(new)) {
        token.update(entries);
    }
    Ok(token.listed.is_some())
}

/// The same, but asks only if it has never answered.
pub fn is_present() -> Outcome<bool> {
    let has_answered = token()?.listed.is_some();
    Ok(has_answered || refresh()?)
}

fn list() -> Option<Vec<Entry>> {
    if let (0, body) = client::ask(wire::LIST_ALL, &[])? {
        return Entry::decode_all(&body);
    }
    // The signer is older than this module.
    let keys = PublicKey::decode_all(&client::ask(wire::LIST, &[])?.1)?;
    Some(keys.into_iter().map(Entry::from).collect())
}

impl Token {
    fn update(&mut self, entries: Vec<Entry>) {
        self.objects.iter_mut().for_each(|old| old.is_gone = true);
        for new in entries.iter().cloned().flat_map(Object::all_of) {
            match self.objects.iter_mut().find(|old| old.is_same(&new)) {
                Some(old) => *old = new,
                None => self.objects.push(new),
            }
        }
        self.listed = Some(entries);
    }

    pub fn open_session(&mut self, flags: CK_FLAGS) -> CK_SESSION_HANDLE {
        self.last_session += 1;
        self.sessions.entry(self.last_session).or_default().flags = flags;
        self.last_session
    }

    pub fn session(&mut self, handle: CK_SESSION_HANDLE) -> Outcome<&mut Session> {
        self.sessions
            .get_mut(&handle)
            .ok_or(CKR_SESSION_HANDLE_INVALID)
    }

    /// How many sessions have all of `flags`.
    pub fn count_sessions(&self, flags: CK_FLAGS) -> CK_ULONG {
        let has_them = |session: &&Session| session.flags & flags == flags;
        self.sessions.values().filter(has_them).count() as CK_ULONG
    }

    /// Closes those whose handle `is_chosen`. The login ends with the last.
    pub fn close_sessions(&mut self, is_chosen: impl Fn(CK_SESSION_HANDLE) -> bool) {
        self.sessions.retain(|&handle, _| !is_chosen(handle));
        self.is_logged_in &= !self.sessions.is_empty();
    }

    pub fn object(&self, handle: CK_OBJECT_HANDLE) -> Option<&Object> {
        let index = usize::try_from(handle.checked_sub(1)?).ok()?;
        self.objects.get(index).filter(|object| !object.is_gone)
    }

    /// The objects that have all of the attributes of `template`.
    pub fn find(&self, template: &[(CK_ATTRIBUTE_TYPE, Vec<u8>)]) -> Vec<CK_OBJECT_HANDLE> {
        // libp11 0.4.12 finds a key by reading all of its class, and gives up at one that is Ed25519.
        let omits_ed25519 = matches!(template, [(CKA_CLASS, _)]) && sys::has_libp11_engine();
        let is_found = |object: &Object| {
            let is_ed25519 = object.entry.key.kind() == KeyKind::Ed25519;
            object.matches(template) && !(omits_ed25519 && is_ed25519)
        };
        let found = (1..)
            .zip(&self.objects)
            .filter(|(_, object)| is_found(object));
        found.map(|(handle, _)| handle).collect()
    }
}
