//! Keeps the keys in an encrypted memory, and opens one for as long as it signs.
//!
//! The memory has a page for each key in its stored form, and then the workspaces' images. It is only
//! read and written through its accessor, so its Clear stays empty.

mod changes;
mod delivery;
mod log;
mod usage;

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use control::text::OneLine;
use memory_backend::{ActionError, Config, EncryptedMemory, Protection, host};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use crate::key::Limit;
use crate::sys::{LONGEST_KEY, Signing, Workspaces};
use crate::wire::{Entry, KeyKind, PublicKey, Refusal, Request};
use crate::{Error, PrivateKey};
pub(crate) use changes::Change;
use delivery::Expected;
pub(crate) use log::Caller;
use log::Log;
pub use usage::KeyStatus;
use usage::Usage;

const MOST_WORKSPACES: usize = 16;

/// Keys that are sealed between operations.
///
/// Its locks are taken in the order of its fields.
pub struct Signer {
    memory: Arc<EncryptedMemory>,
    room: usize,
    /// Held by the one change in progress.
    changing: Mutex<()>,
    /// Each use of the memory reads it, so that a lock or a removal can wait them out.
    operations: RwLock<()>,
    workspaces: Arc<Workspaces>,
    /// Held only for moments.
    keys: RwLock<Vec<Arc<Stored>>>,
    expected: Expected,
    log: Mutex<Option<Log>>,
    /// The labels of the keys that sign for a forwarded agent.
    forwarded: Mutex<Vec<String>>,
}

#[derive(Clone)]
struct Stored {
    entry: Entry,
    limit: Limit,
    /// The bytes of the memory that have its stored form.
    place: Range<usize>,
    usage: Arc<Usage>,
}

impl Signer {
    /// Takes in `keys`, each with its label. Call it on scrubbed stack.
    pub fn new(keys: &[(String, PrivateKey)], protection: Protection) -> Result<Self, Error> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // All of the memory counts against the memlock limit, of which the usual 8 MiB leave little.
        let (more_keys, more_images) = match host::can_lock_any_size() {
            true => (256, 16),
            false => (32, 1),
        };
        let (room, images) = (keys.len() + more_keys, keys.len() + more_images);
        let (workspaces, size) =
            Workspaces::new(cores.clamp(2, MOST_WORKSPACES), images, room * LONGEST_KEY)?;
        let workspaces = Arc::new(workspaces);
        let mut config = Config::new(size);
        config.protection = protection;
        let to_destroy = Arc::clone(&workspaces);
        config.on_fatal = Box::new(move |fatal| {
            to_destroy.destroy();
            // With stderr gone there is nobody left to tell.
            let _ = writeln!(io::stderr(), "error: {}", OneLine(fatal));
        });
        let signer = Self {
            memory: Arc::new(EncryptedMemory::new(config)?),
            room,
            changing: Mutex::new(()),
            operations: RwLock::new(()),
            workspaces,
            keys: RwLock::default(),
            expected: Expected::default(),
            log: Mutex::new(None),
            forwarded: Mutex::default(),
        };
        for (label, key) in keys {
            match signer.put(Change::Add, label, || Ok(key)) {
                Err(Error::LabelInUse(_) | Error::KeyInUse(_)) => {
                    return Err(Error::Duplicate(label.clone()));
                }
                outcome => outcome?,
            }
        }
        Ok(signer)
    }

    /// The public halves of the keys that are not retired.
    pub fn keys(&self) -> Vec<PublicKey> {
        let keys = self.keys.read();
        let current = keys.iter().filter(|stored| !stored.entry.is_retired);
        current.map(|stored| stored.entry.key.clone()).collect()
    }

    /// All that clients may know of each key. They print labels as they get them, so those are escaped.
    pub fn entries(&self) -> Vec<Entry> {
        let keys = self.keys.read();
        let for_clients = |stored: &Arc<Stored>| {
            let mut entry = stored.entry.clone();
            entry.key.label = OneLine(entry.key.label).to_string();
            entry
        };
        keys.iter().map(for_clients).collect()
    }

    /// What each key is, and how it has been used.
    pub fn status(&self) -> Vec<KeyStatus> {
        let keys = self.keys.read();
        let status = |stored: &Arc<Stored>| KeyStatus::new(&stored.entry, &stored.usage);
        keys.iter().map(status).collect()
    }

    /// Where the keys rest.
    pub fn memory(&self) -> &Arc<EncryptedMemory> {
        &self.memory
    }

    /// Signs. Any number of threads may, and wait only when every workspace is in use.
    pub fn sign(&self, request: &Request<'_>) -> Result<Vec<u8>, Refusal> {
        self.sign_for(request, None)
    }

    /// From now on, appends a line of JSON to the file or FIFO at `path` for each request to sign:
    /// the time, the key, the result and who asked.
    pub fn log_to(&self, path: &Path) -> Result<(), Error> {
        *self.log.lock() = Some(Log::open(path)?);
        Ok(())
    }

    /// Lets whatever key has this `label`, now or later, sign for hosts that `ssh` forwards the agent to.
    pub fn allow_forwarding(&self, label: &str) {
        self.forwarded.lock().push(label.into());
    }

    pub(crate) fn may_be_forwarded(&self, id: &[u8]) -> bool {
        let stored = self.find(|stored| stored.entry.key.id == id);
        stored.is_some_and(|stored| self.forwarded.lock().contains(&stored.entry.key.label))
    }

    /// How many lines the log has had no room for.
    pub fn missed_log_lines(&self) -> u64 {
        self.log.lock().as_ref().map_or(0, |log| log.missed)
    }

    pub(crate) fn sign_for(
        &self,
        request: &Request<'_>,
        caller: Option<&Caller>,
    ) -> Result<Vec<u8>, Refusal> {
        let operation = self.operations.read();
        let stored = self.find(|stored| stored.entry.key.id == request.id());
        let signature = match &stored {
            Some(stored) => self.sign_with(stored, request),
            None => Err(Refusal::NoSuchKey),
        };
        // A lock must not wait for the log's disk.
        drop(operation);
        self.record(stored.as_deref(), signature.as_ref().err().copied(), caller);
        signature
    }

    /// Counts and logs a request that could not even be passed on.
    pub(crate) fn refuse(&self, id: &[u8], refusal: Refusal, caller: &Caller) {
        let stored = self.find(|stored| stored.entry.key.id == id);
        self.record(stored.as_deref(), Some(refusal), Some(caller));
    }

    fn record(&self, stored: Option<&Stored>, refusal: Option<Refusal>, caller: Option<&Caller>) {
        if let Some(stored) = stored {
            stored.usage.count(refusal.is_none());
        }
        if let Some(log) = &mut *self.log.lock() {
            log.record(stored.map(|stored| &stored.entry.key), refusal, caller);
        }
    }

    fn sign_with(&self, stored: &Stored, request: &Request<'_>) -> Result<Vec<u8>, Refusal> {
        let (public, place) = (&stored.entry.key, stored.place.clone());
        match request {
            Request::Digest(request) if stored.limit.allows(request.scheme) => {
                let signing = Signing::check(request, public)?;
                let workspace = self.workspaces.take();
                workspace.sign(&self.memory, (place, public), &signing)
            }
            Request::Ed25519 { message, .. } if public.kind() == KeyKind::Ed25519 => {
                let workspace = self.workspaces.take();
                workspace.sign_ed25519(&self.memory, place, message)
            }
            _ => Err(Refusal::WrongKind),
        }
    }

    /// Destroys the keys, also under a signature that is waiting for a TPM. It fails if that
    /// thread does not come back, for its stack may hold a secret.
    pub fn wipe(&self) -> Result<(), ActionError> {
        self.forget_deliveries();
        self.workspaces.destroy();
        self.memory.wipe()
    }

    /// Waits for the operations in hand, and holds up any more.
    pub(crate) fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.operations.write()
    }

    fn find(&self, is_wanted: impl Fn(&Stored) -> bool) -> Option<Arc<Stored>> {
        let keys = self.keys.read();
        keys.iter().find(|stored| is_wanted(stored)).cloned()
    }
}
