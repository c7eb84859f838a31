//! Keeps the keys in an encrypted memory, and opens one for as long as it signs.
//!
//! To work out a key's Montgomery and blinding values takes longer than to sign with them. So each
//! *bench*, a heap for one operation at a time, has its own sealed image of each key with those values.
//! The memory is only read and written through its accessor, so its Clear stays empty.

use std::sync::Arc;

use memory_backend::{Config, EncryptedMemory, Memory, Protection, scrubbed_to};
use parking_lot::{Condvar, Mutex, RwLock, RwLockWriteGuard};

use crate::openssl::{Heap, Key, Signing};
use crate::wire::{PublicKey, Refusal, Request, Scheme};
use crate::{Error, PrivateKey, Unprotected};

const MOST_BENCHES: usize = 16;
/// OpenSSL goes some 8 KiB deep. A test looks for what lies below.
const STACK: usize = 24 << 10;

/// Keys that are sealed between operations.
pub struct Signer {
    memory: Arc<EncryptedMemory>,
    keys: Vec<Stored>,
    idle: (Mutex<Vec<Bench>>, Condvar),
    /// Each operation reads it, so that a lock or a wipe can wait them out.
    operations: RwLock<()>,
}

struct Stored {
    public: PublicKey,
    der_len: usize,
}

struct Bench {
    /// Its row of images in the memory, from 1. Row 0 has the keys in DER.
    row: usize,
    heap: Heap,
    keys: Vec<Key>,
}

impl Signer {
    /// Takes in `keys`, each with its label. Call it on scrubbed stack.
    pub fn new(keys: &[(String, PrivateKey)], protection: Protection) -> Result<Self, Error> {
        let benches = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .clamp(2, MOST_BENCHES);
        let mut config = Config::new((1 + benches) * keys.len().max(1) * Heap::LONGEST_IMAGE);
        config.protection = protection;
        let bench = |row| {
            let keys = keys.iter().map(|_| Key::default()).collect();
            Heap::new().map(|heap| Bench { row, heap, keys })
        };
        let benches = (1..=benches).map(bench).collect::<Result<_, _>>()?;
        let mut signer = Self {
            memory: Arc::new(EncryptedMemory::new(config)?),
            keys: Vec::new(),
            idle: (Mutex::new(benches), Condvar::new()),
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
        } else if der.len() > Heap::LONGEST_IMAGE {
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
        (self
            .memory
            .write(self.keys.len() * Heap::LONGEST_IMAGE, &der))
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

    /// Signs. Any number of threads may, and wait only when every bench is in use.
    pub fn sign(&self, request: &Request<'_>) -> Result<Vec<u8>, Refusal> {
        let index = self.keys().position(|key| key.id == request.id);
        let index = index.ok_or(Refusal::NoSuchKey)?;
        let signing = Signing::check(request, &self.keys[index].public)?;

        let (idle, returned) = &self.idle;
        let mut all = idle.lock();
        returned.wait_while(&mut all, |all| all.is_empty());
        let mut bench = all.pop().expect("one is idle");
        drop(all);
        let operation = self.operations.read();
        let signature = scrubbed_to::<STACK, _>(|| self.sign_on(&mut bench, index, &signing));
        bench.heap.wipe();
        drop(operation);
        if signature.is_err() {
            bench.keys[index] = Key::default();
        }
        idle.lock().push(bench);
        returned.notify_one();
        signature
    }

    /// After an error, the bench's key is no longer that of its image.
    fn sign_on(
        &self,
        bench: &mut Bench,
        index: usize,
        signing: &Signing,
    ) -> Result<Vec<u8>, Refusal> {
        let (stored, key, heap) = (&self.keys[index], &mut bench.keys[index], &mut bench.heap);
        let place = |row| (row * self.keys.len() + index) * Heap::LONGEST_IMAGE;
        let (row, len) = match Heap::image_len(&key.blocks) {
            0 => (0, stored.der_len),
            len => (bench.row, len),
        };
        (self.memory.read(place(row), heap.image(len))).map_err(|_| Refusal::Locked)?;
        #[allow(unsafe_code)]
        // SAFETY: the image is authentic, and is what this bench last packed for this key, or its DER.
        let signature =
            unsafe { key.sign(heap, &stored.public, signing) }.ok_or(Refusal::Failed)?;
        let image = heap.pack(&key.blocks).ok_or(Refusal::Failed)?;
        (self.memory.write(place(bench.row), image)).map_err(|_| Refusal::Locked)?;
        Ok(signature)
    }

    /// Waits for the operations in hand, and holds up any more.
    pub(crate) fn stand_still(&self) -> RwLockWriteGuard<'_, ()> {
        self.operations.write()
    }
}
