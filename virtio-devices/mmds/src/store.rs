//! The service's part of the memory, in slots of one size:
//!
//! ```text
//! | the document … the tokens' key | a connection | a connection | …
//!                                  |<---- 16 for each interface ---->|
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::{Memory, PAGE_SIZE, scrubbed_deeply};
use parking_lot::{Mutex, MutexGuard};
use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::{Map, Value};

use crate::Error;
use crate::document::{compact, parse, patched};

/// How many connections an interface serves at once.
pub(crate) const CONNECTIONS: usize = 16;
/// The most bytes in the head of a guest's request.
pub(crate) const MAX_REQUEST: usize = 2 * PAGE_SIZE;
/// What a slot has besides room for the document: enough for a request, and for a reply's head.
const SLACK: usize = MAX_REQUEST + PAGE_SIZE;
const KEY_BYTES: usize = 32;

/// The document of one VM. It starts empty, whatever the memory holds.
pub struct Store {
    memory: Arc<dyn Memory>,
    start: usize,
    slot_len: usize,
    interfaces: usize,
    limit: usize,
    /// Held for as long as any plaintext is on the heap.
    contents: Mutex<Contents>,
    counters: Mutex<BTreeMap<&'static str, u64>>,
}

#[derive(Default)]
struct Contents {
    /// Of the document. No JSON text is empty.
    len: usize,
    has_key: bool,
}

impl Store {
    /// How many bytes of memory serve documents of up to `limit` bytes on so many `interfaces`.
    pub fn room_for(limit: usize, interfaces: usize) -> usize {
        (limit.next_multiple_of(PAGE_SIZE) + SLACK) * (1 + interfaces * CONNECTIONS)
    }

    /// A store in `area` of `memory`, for documents of up to `limit` bytes or as many as fit.
    /// There is none if the area is too small for any.
    pub fn new(
        memory: Arc<dyn Memory>,
        area: Range<usize>,
        limit: usize,
        interfaces: usize,
    ) -> Option<Self> {
        let slot_len = area.len() / (1 + interfaces * CONNECTIONS);
        Some(Self {
            memory,
            start: area.start,
            slot_len,
            interfaces,
            limit: limit.min(slot_len.checked_sub(SLACK)?),
            contents: Mutex::default(),
            counters: Mutex::default(),
        })
    }

    /// Replaces the document. After an error it is as it was.
    pub fn put(&self, json: &[u8]) -> Result<(), Error> {
        self.open(|store| store.write(&compact(&parse(json)?, self.limit)?))
    }

    /// Changes it by a JSON merge patch. After an error it is as it was.
    pub fn patch(&self, patch: &[u8]) -> Result<(), Error> {
        self.open(|store| {
            let old = store.text()?.ok_or(Error::Empty)?;
            store.write(&patched(&old, patch, self.limit)?)
        })
    }

    /// The document, or an empty object.
    pub fn get(&self) -> Result<Value, Error> {
        self.open(|store| store.value())
    }

    /// Once the memory is locked, waits until no call still has plaintext that it read before.
    pub fn settle(&self, patience: Duration) {
        drop(self.contents.try_lock_for(patience));
    }

    /// Totals, under the names of Firecracker's metrics.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.counters.lock().clone().into_iter().collect()
    }

    pub(crate) fn count(&self, name: &'static str, amount: usize) {
        *self.counters.lock().entry(name).or_default() += amount as u64;
    }

    /// Where a connection keeps its request, and then its reply.
    pub(crate) fn slot(&self, interface: usize, connection: usize) -> Range<usize> {
        assert!(interface < self.interfaces && connection < CONNECTIONS);
        let start = self.start + (1 + interface * CONNECTIONS + connection) * self.slot_len;
        start..start + self.slot_len
    }

    /// The one way to the plaintext. `work` runs alone, on scrubbed stack.
    pub(crate) fn open<T>(&self, work: impl FnOnce(&mut Open<'_>) -> T) -> T {
        let mut open = Open {
            store: self,
            contents: self.contents.lock(),
        };
        scrubbed_deeply(|| work(&mut open))
    }
}

/// A store, within [`Store::open`].
pub(crate) struct Open<'store> {
    store: &'store Store,
    contents: MutexGuard<'store, Contents>,
}

impl Open<'_> {
    pub(crate) fn memory(&self) -> &dyn Memory {
        &*self.store.memory
    }

    pub(crate) fn value(&self) -> Result<Value, Error> {
        let text = self.text()?;
        text.map_or_else(|| Ok(Map::new().into()), |text| parse(&text))
    }

    /// It is made at its first use, so the clones of a snapshot each have their own.
    pub(crate) fn token_key(&mut self) -> Result<[u8; KEY_BYTES], Error> {
        let (mut key, at) = (
            [0; KEY_BYTES],
            self.store.start + self.store.slot_len - KEY_BYTES,
        );
        if self.contents.has_key {
            self.memory().read(at, &mut key)?;
        } else {
            // A request this short is filled whole.
            getrandom(&mut key, GetRandomFlags::empty()).map_err(std::io::Error::from)?;
            self.memory().write(at, &key)?;
            self.contents.has_key = true;
        }
        Ok(key)
    }

    fn text(&self) -> Result<Option<Vec<u8>>, Error> {
        let mut text = vec![0; self.contents.len];
        self.memory().read(self.store.start, &mut text)?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    /// In one access, which a lock cannot cut in two, and over all of the old text.
    fn write(&mut self, text: &[u8]) -> Result<(), Error> {
        let mut padded = vec![0; text.len().max(self.contents.len)];
        padded[..text.len()].copy_from_slice(text);
        self.memory().write(self.store.start, &padded)?;
        self.contents.len = text.len();
        Ok(())
    }
}
