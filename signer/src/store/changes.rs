//! Adds, replaces and removes keys while the signer runs. A change that fails changes nothing.

use std::borrow::Borrow;
use std::sync::Arc;

use control::text::OneLine;
use memory_backend::{ActionError, Memory, PAGE_SIZE, scrubbed_deeply};

use super::{Signer, Stored};
use crate::sys::LONGEST_KEY;
use crate::wire::KeyKind;
use crate::{Certificates, Error, PrivateKey};

/// What a key's label must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    /// No key's yet.
    Add,
    /// Some key's.
    Replace,
}

impl Signer {
    /// Takes in `key` under a label that no key has.
    pub fn add(&self, label: &str, key: PrivateKey) -> Result<(), Error> {
        self.put(Change::Add, label, || Ok(key))
    }

    /// Passes `label` to `key`. The key that had it is *retired*: no search finds it, but it signs
    /// for clients that hold it until it is removed. If the two are the same, only new certificates
    /// are taken.
    pub fn replace(&self, label: &str, key: PrivateKey) -> Result<(), Error> {
        self.put(Change::Replace, label, || Ok(key))
    }

    /// Gives the key that `certificates` are for its certificate and chain. Returns its label.
    pub fn set_certificates(&self, certificates: &Certificates) -> Result<String, Error> {
        let _one_at_a_time = self.changing.lock();
        let mut keys = self.keys.write();
        let is_theirs = |stored: &&mut Arc<Stored>| certificates.are_for(&stored.entry.key);
        let stored = keys
            .iter_mut()
            .find(is_theirs)
            .ok_or(Error::NoKeyForCertificate)?;
        let label = stored.entry.key.label.clone();
        if stored.entry.is_retired {
            return Err(Error::RetiredKeysCertificate(label));
        }
        let chain = certificates.chain_of(&stored.entry.key)?;
        Arc::make_mut(stored).entry.certificates = chain;
        Ok(label)
    }

    /// Destroys the keys that have `name` as their label, or as their ID in hexadecimal; with
    /// `only_retired`, only such of them. Signatures in hand are finished. Returns how many.
    pub fn remove(&self, name: &str, only_retired: bool) -> Result<usize, Error> {
        let _one_at_a_time = self.changing.lock();
        let is_chosen = |stored: &Stored| {
            let (entry, id) = (&stored.entry, hex::encode(&stored.entry.key.id));
            let label = &entry.key.label;
            let is_named = label == name
                || OneLine(label).to_string() == name
                || id.eq_ignore_ascii_case(name);
            is_named && (entry.is_retired || !only_retired)
        };
        if self.find(is_chosen).is_none() {
            let name = name.into();
            return Err(if only_retired {
                Error::NoRetiredKey(name)
            } else {
                Error::NoSuchKey(name)
            });
        }
        let paused = self.pause();
        self.workspaces.discard_images(&self.memory)?;
        let removed = Vec::from_iter(self.keys.write().extract_if(.., |stored| is_chosen(stored)));
        let _operation = parking_lot::RwLockWriteGuard::downgrade(paused);
        for stored in &removed {
            let page = stored.place.start / PAGE_SIZE;
            self.memory.discard(page..page + 1)?;
        }
        // Whatever is left of their ciphertext then has no key.
        self.memory.rekey()?;
        Ok(removed.len())
    }

    /// `open` gives the key, which is dropped before anything can wait for a TPM.
    pub(crate) fn put<K: Borrow<PrivateKey>>(
        &self,
        change: Change,
        label: &str,
        open: impl FnOnce() -> Result<K, Error>,
    ) -> Result<(), Error> {
        let _one_at_a_time = self.changing.lock();
        let has_the_label =
            |stored: &Stored| !stored.entry.is_retired && stored.entry.key.label == label;
        match (change, self.find(has_the_label)) {
            (Change::Add, Some(_)) => return Err(Error::LabelInUse(label.into())),
            (Change::Replace, None) => return Err(Error::NoSuchKey(label.into())),
            _ => {}
        }
        let _operation = self.operations.read();
        // Fails if the memory is locked or wiped. It touches no page.
        self.memory.read(0, &mut [])?;

        let workspace = self.workspaces.take();
        let mut page = self.memory.buffer(LONGEST_KEY)?;
        let (mut entry, limit, len) = workspace.before_any_wipe(|| {
            scrubbed_deeply(|| {
                let key = open()?;
                let (key, form) = (key.borrow(), key.borrow().stored_form()?);
                let entry = key.entry(label)?;
                if entry.key.kind() != KeyKind::Ed25519 {
                    key.unprotected()?.sign_once()?;
                }
                let room = page.get_mut(..form.len()).ok_or(Error::Damaged)?;
                room.copy_from_slice(&form);
                Ok::<_, Error>((entry, key.limit(), form.len()))
            })
        })??;

        let (place, usage) = match self.find(|stored| stored.entry.key.id == entry.key.id) {
            Some(same) if !same.entry.is_retired && !has_the_label(&same) => {
                return Err(Error::KeyInUse(same.entry.key.label.clone()));
            }
            // The ID does not cover RSA's exponent.
            Some(same) if same.entry.key.exponent != entry.key.exponent => {
                return Err(Error::KeyInUse(same.entry.key.label.clone()));
            }
            Some(same) => {
                if entry.certificates.is_empty() {
                    entry.certificates = same.entry.certificates.clone();
                }
                (same.place.clone(), Arc::clone(&same.usage))
            }
            None => {
                let start = self.free_place()?;
                page.store(0..LONGEST_KEY, start)?;
                (start..start + len, Arc::default())
            }
        };

        let mut keys = self.keys.write();
        keys.retain(|stored| stored.entry.key.id != entry.key.id);
        let old = keys.iter().position(|stored| has_the_label(stored));
        if let Some(index) = old {
            Arc::make_mut(&mut keys[index]).entry.is_retired = true;
        }
        let index = old.unwrap_or(keys.len());
        keys.insert(
            index,
            Arc::new(Stored {
                entry,
                limit,
                place,
                usage,
            }),
        );
        Ok(())
    }

    fn free_place(&self) -> Result<usize, Error> {
        let keys = self.keys.read();
        let mut places = (0..self.room).map(|index| index * LONGEST_KEY);
        let free = places.find(|&start| keys.iter().all(|stored| stored.place.start != start));
        free.ok_or(Error::Full(self.room))
    }
}

impl From<memory_backend::AccessError> for Error {
    fn from(error: memory_backend::AccessError) -> Self {
        match ActionError::from(error) {
            ActionError::Locked => Self::Locked,
            other => other.into(),
        }
    }
}
