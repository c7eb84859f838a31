//! Keeps the keys in an encrypted memory, and opens one for as long as it signs.
//!
//! The memory has a page for each key in its stored form, and then the workspaces' images. It is only
//! read and written through its accessor, so its Clear stays empty.

use std::sync::Arc;

use memory_backend::{Config, EncryptedMemory, Memory, Protection};
use parking_lot::{RwLock, RwLockWriteGuard};

use crate::openssl::{Heap, Signing};
use crate::wire::{PublicKey, Refusal, Request, Scheme};
use crate::workspace::Workspaces;
use crate::{Error, PrivateKey, Unprotected};

const MOST_WORKSPACES: usize = 16;
/// The memory has room for this many keys, or for as many as it starts with.
const ROOM_FOR_KEYS: usize = 256;

/// Keys that are sealed between operations.
pub struct Signer {
    memory: Arc<EncryptedMemory>,
    keys: Vec<Stored>,
    workspaces: Arc<Workspaces>,
    /// Each operation reads it, so that a lock can wait them out.
    operations: RwLock<()>,
}

struct Stored {
    public: PublicKey,
    der_len: usize,
}

impl Signer {
    /// Takes in `keys`, each with its label. Call it on scrubbed stack.
    pub fn new(keys: &[(String, PrivateKey)], protection: Protection) -> Result<Self, Error> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let room = keys.len().max(ROOM_FOR_KEYS);
        // All of the memory counts against the memlock limit, so not every key can have images.
        let images = (keys.len() + 2).max(8);
        let (workspaces, size) = Workspaces::new(
            cores.clamp(2, MOST_WORKSPACES),
            images,
            room * Heap::LONGEST_KEY,
        )?;
        let workspaces = Arc::new(workspaces);
        let mut config = Config::new(size);
        config.protection = protection;
        let (to_destroy, report) = (Arc::clone(&workspaces), config.on_fatal);
        config.on_fatal = Box::new(move |fatal| {
            to_destroy.destroy();
            report(fatal);
        });
        let mut signer = Self {
            memory: Arc::new(EncryptedMemory::new(config)?),
            keys: Vec::new(),
            workspaces,
            operations: RwLock::new(()),
        };
        (keys.iter()).try_for_each(|(label, key)| signer.add(label, key))?;
        Ok(signer)
    }

    fn add(&mut self, label: &str, key: &PrivateKey) -> Result<(), Error> {
        let (public, der) = (key.public(label)?, key.to_der()?);
        if self
            .keys()
            .any(|other| other.label == label || other.id == public.id)
        {
            return Err(Error::Duplicate(label.into()));
        } else if der.len() > Heap::LONGEST_KEY {
            return Err(Error::Damaged);
        }
        let first_use = Request {
            id: &public.id,
            scheme: if public.is_rsa() {
                Scheme::Pkcs1
            } else {
                Scheme::Ecdsa
            },
            hash_first: None,
            data: &[1],
        };
        (Unprotected::new(key)?.sign(&first_use)).map_err(|_| Error::Damaged)?;
        (self.memory.write(self.keys.len() * Heap::LONGEST_KEY, &der))
            .map_err(std::io::Error::other)?;
        let der_len = der.len();
        self.keys.push(Stored { public, der_len });
        Ok(())
    }

    /// The public halves.
    pub fn keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.keys.iter().map(|stored| &stored.public)
    }

    /// Where the keys rest.
    pub fn memory(&self) -> &Arc<EncryptedMemory> {
        &self.memory
    }

    /// Signs. Any number of threads may, and wait only when every workspace is in use.
    pub fn sign(&self, request: &Request<'_>) -> Result<Vec<u8>, Refusal> {
        let index = self.keys().position(|key| key.id == request.id);
        let index = index.ok_or(Refusal::NoSuchKey)?;
        let Stored { public, der_len } = &self.keys[index];
        let signing = Signing::check(request, public)?;
        let start = index * Heap::LONGEST_KEY;
        let _operation = self.operations.read();
        let workspace = self.workspaces.take();
        workspace.sign(&self.memory, (start..start + der_len, public), &signing)
    }

    /// Destroys the keys, also under a signature that is waiting for a TPM.
    pub fn wipe(&self) {
        self.workspaces.destroy();
        self.memory.wipe();
    }

    /// Waits for the operations in hand, and holds up any more.
    pub(crate) fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.operations.write()
    }
}
