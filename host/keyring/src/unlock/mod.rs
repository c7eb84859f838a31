//! Unlocks the host. The host makes a [`Challenge`], and whoever has the operator's identity answers
//! it, here or on another machine.
//!
//! The answer has the keys of the present locks and the keys for storage, and nothing that would
//! open a later lock. It is encrypted to an identity that exists only during this unlock, so what
//! stays of it in the buffers of pipes and of `sshd` is of no use.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io;
use std::sync::mpsc::channel;
use std::time::Duration;

use control::host::{HostRecipients, Keyring, is_set_up};
use control::{ClientError, Identity, Recipients, WrapError};
use memory_backend::scrubbed_deeply;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::error::Error;
use crate::everything::{KEYRING, Outcome, on_each};
use crate::files::{Copies, Files, PREVIOUS};
use crate::handle;
use crate::identity::HostIdentity;
use crate::members::{Member, members};

/// What the host wants opened. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    copies: Copies,
    /// Those that the host uses now, if it can read them.
    recipients: Option<HostRecipients>,
    wants_storage: bool,
    locks: Vec<Lock>,
    /// Of the answer.
    recipient: String,
}

#[derive(Serialize, Deserialize)]
struct Lock {
    wrapped_key: String,
    /// Whether it is the caller's own. Another user could show the key of anything.
    is_trusted: bool,
}

/// An error in it is in words for the user. The program's allocator wipes it.
#[derive(Serialize, Deserialize)]
struct Answer {
    storage: Result<Storage, String>,
    /// In hexadecimal.
    keys: Vec<Result<String, String>>,
}

#[derive(Serialize, Deserialize)]
struct Storage {
    identities: String,
    /// The copy that has them, and its recipients.
    copy: usize,
    recipients: HostRecipients,
}

impl Challenge {
    /// An armoured age file for [`Unlocking::finish`]. It calls `passphrase` if the host's identity
    /// has one, and there is no `identity`. It fails if nothing at all opens.
    pub fn answer(
        &self,
        identity: Option<&Identity>,
        passphrase: impl Fn() -> io::Result<String>,
    ) -> Result<String, Error> {
        scrubbed_deeply(|| {
            let (opened, why_not) = self.open_copies(identity, passphrase);
            let no_passphrase = || Err(io::ErrorKind::InvalidData.into());
            let for_locks = |(_, it): &(_, HostIdentity)| {
                Identity::parse(it.for_locks.as_bytes(), no_passphrase)
            };
            let for_locks: Vec<_> = opened.iter().map(for_locks).collect::<Result<_, _>>()?;
            let key_of = |lock: &Lock| {
                let unwrap = |it: &Identity| match lock.is_trusted {
                    true => it.unwrap(&lock.wrapped_key),
                    false => it.unwrap_lock(&lock.wrapped_key),
                };
                let mut tries = for_locks.iter().chain(identity).map(unwrap);
                match tries.find(|it| !matches!(it, Err(WrapError::WrongIdentity))) {
                    Some(key) => key
                        .map(|key| hex::encode(&*key))
                        .map_err(|it| it.to_string()),
                    None => Err(
                        "its lock is for other recipients. Give --identity with one of theirs."
                            .into(),
                    ),
                }
            };
            let keys = Vec::from_iter(self.locks.iter().map(key_of));
            let is_current =
                |(_, it): &&(_, HostIdentity)| Some(&it.recipients) == self.recipients.as_ref();
            let chosen = opened.iter().find(is_current);
            let chosen = chosen.or(opened.first().filter(|(copy, _)| *copy != PREVIOUS));
            if chosen.is_none()
                && self.copies.iter().any(Option::is_some)
                && keys.iter().all(Result::is_err)
            {
                return Err(Error::Closed(why_not));
            }
            let storage = chosen
                .filter(|_| self.wants_storage)
                .map(|(copy, it)| Storage {
                    identities: it.for_storage.to_string(),
                    copy: *copy,
                    recipients: it.recipients.clone(),
                });
            let answer = Answer {
                storage: storage.ok_or(why_not),
                keys,
            };
            let text = Zeroizing::new(serde_json::to_vec(&answer).map_err(io::Error::from)?);
            Ok(Recipients::of_a_peer(&self.recipient)?.encrypt(&text)?)
        })
    }

    /// Those that open, each with its place, and the best reason that any other does not.
    fn open_copies(
        &self,
        identity: Option<&Identity>,
        passphrase: impl Fn() -> io::Result<String>,
    ) -> (Vec<(usize, HostIdentity)>, String) {
        let (typed, mut opened, mut refusal) = (OnceCell::new(), Vec::new(), None);
        let ask = || match typed.get_or_init(&passphrase) {
            Ok(text) => Ok(text.clone()),
            Err(error) => Err(io::Error::other(error.to_string())),
        };
        for (place, copy) in self.copies.iter().enumerate() {
            let Some(file) = copy
                .as_ref()
                .filter(|_| !self.copies[..place].contains(copy))
            else {
                continue;
            };
            let text = match identity {
                Some(identity) => identity.open(file),
                None => Identity::decrypt(None, file.as_bytes(), ask),
            };
            match text.and_then(|text| HostIdentity::parse(&text).ok_or(WrapError::Damaged)) {
                Ok(found) => opened.push((place, found)),
                Err(WrapError::Damaged) => {}
                Err(other) => refusal = refusal.or(Some(other)),
            }
        }
        let why_not = match (refusal, identity) {
            (None, _) => Error::NoIdentity.to_string(),
            (Some(WrapError::WrongIdentity), None) => {
                "give an operator's identity, best from another machine: \
                 cryptvmm unlock --ssh HOST --identity FILE"
                    .into()
            }
            (Some(WrapError::WrongIdentity), _) => {
                "that is not the identity of any of its recipients".into()
            }
            (Some(WrapError::NoPassphrase(_)), Some(_)) => {
                "it has a passphrase. Leave out --identity.".into()
            }
            (Some(other), _) => other.to_string(),
        };
        (opened, why_not)
    }
}

/// An unlock that waits for its answer.
pub struct Unlocking {
    /// What is to be answered.
    pub challenge: Challenge,
    identity: Identity,
    /// Those that are locked. The challenge has their keys first.
    members: Vec<Member>,
    patience: Duration,
}

impl Unlocking {
    /// Asks the caller's members for their locks, and reports those that do not answer. `others` are
    /// the wrapped keys of locks that have outlived their members.
    pub fn begin(others: &[&str], patience: Duration, mut report: impl FnMut(Outcome)) -> Self {
        let (found, locks) = channel();
        let fetch = move |member: &Member| {
            match member.client().wrapped_key() {
                Ok(wrapped_key) => drop(found.send((member.clone(), wrapped_key))),
                Err(ClientError::Refused(_)) => {}
                Err(other) => return Err(other.into()),
            }
            Ok("asked")
        };
        on_each(members(), patience, fetch, |_, outcome| {
            if outcome.result.is_err() {
                report(outcome);
            }
        });
        let lock = |(member, wrapped_key): (Member, String)| {
            let is_trusted = member.user == geteuid().as_raw() && member.pid != 0;
            (
                member,
                Lock {
                    wrapped_key,
                    is_trusted,
                },
            )
        };
        let (members, mut locks): (Vec<_>, Vec<_>) = locks.try_iter().map(lock).unzip();
        let is_trusted = true;
        locks.extend(others.iter().map(|&it| Lock {
            wrapped_key: it.into(),
            is_trusted,
        }));
        let (files, (identity, recipient)) =
            (Files::of_the_host(), scrubbed_deeply(Identity::generate));
        let is_in_order = Keyring::check_unlocked().is_ok() && files.look_whole();
        let challenge = Challenge {
            copies: files.read(),
            recipients: files.read_recipients(),
            wants_storage: geteuid().is_root() && is_set_up() && !is_in_order,
            locks,
            recipient,
        };
        Self {
            challenge,
            identity,
            members,
            patience,
        }
    }

    /// Whether there is anything to unlock.
    pub fn is_needed(&self) -> bool {
        self.challenge.wants_storage || !self.challenge.locks.is_empty()
    }

    /// Unlocks the keyring and then the members. Returns, for each of the other locks, whether the
    /// `answer` has opened it.
    pub fn finish(self, answer: &str, mut report: impl FnMut(Outcome)) -> Result<Vec<bool>, Error> {
        scrubbed_deeply(|| {
            let answer = self.identity.open(answer).map_err(|_| Error::Garbled)?;
            drop(self.identity);
            let Answer { storage, mut keys } =
                serde_json::from_slice(&answer).map_err(|_| Error::Garbled)?;
            if keys.len() != self.challenge.locks.len() {
                return Err(Error::Garbled);
            }
            if self.challenge.wants_storage {
                let unlock = |storage: Storage| {
                    repair(&Files::of_the_host(), &self.challenge.copies, &storage);
                    handle::unlock(&storage.identities).map(|()| "unlocked")
                };
                let (name, result) = (
                    KEYRING.into(),
                    storage.map_err(Error::Closed).and_then(unlock),
                );
                report(Outcome { name, result });
            }
            let others = keys.split_off(self.members.len());
            let sockets = self.members.iter().map(|it| it.socket.clone());
            let keys: HashMap<_, _> = sockets.zip(keys).collect();
            let unlock = move |member: &Member| {
                scrubbed_deeply(|| {
                    let key = keys[&member.socket]
                        .as_ref()
                        .map_err(|why| io::Error::other(why.clone()))?;
                    let key = Zeroizing::new(hex::decode(key).map_err(|_| Error::Garbled)?);
                    Ok(member.client().unlock(&key).map(|()| "unlocked")?)
                })
            };
            on_each(self.members, self.patience, unlock, |_, outcome| {
                report(outcome)
            });
            Ok(others.iter().map(Result::is_ok).collect())
        })
    }
}

/// A failure does not stop the unlock, which may be what makes room on the disk.
fn repair(files: &Files, asked_about: &Copies, storage: &Storage) {
    let attempt = || {
        let _claim = files.claim()?;
        // A change of the recipients may have come since.
        let good = asked_about
            .get(storage.copy)
            .filter(|_| files.read() == *asked_about);
        match good.and_then(Option::as_ref) {
            Some(good) => files.repair(good, &storage.recipients),
            None => Ok(Vec::new()),
        }
    };
    match attempt() {
        Ok(changes) => changes.iter().for_each(|line| tracing::warn!("{line}")),
        Err(error) => {
            tracing::warn!("a file of the host's identity is damaged, and stays so: {error}")
        }
    }
}

#[cfg(test)]
mod tests;
