//! Where a key is plaintext while it signs.
//!
//! A *workspace* is a heap for one signature at a time. To work out a key's Montgomery and blinding
//! values takes longer than to sign with them, so each workspace keeps sealed *images* of what its
//! latest keys left in that heap.
//!
//! Any access to the memory can wait for a TPM, and a wipe must not. So a key enters and leaves the
//! memory only in a [`Buffer`], which the memory's own wipe takes back, and a heap is locked only
//! for arithmetic.

use std::io;
use std::ops::Range;

use memory_backend::{AccessError, Buffer, EncryptedMemory, Memory, PAGE_SIZE, scrubbed_to};
use parking_lot::{Condvar, Mutex};
use ring::signature::Ed25519KeyPair;

use super::heap::Heap;
use super::sign::{KeyObject, Signing};
use crate::wire::{PublicKey, Refusal};

/// OpenSSL goes some 8 KiB deep. A test looks for what lies below.
const ARITHMETIC_STACK: usize = 24 << 10;
/// The memory clears the stack that its cipher uses. This has that flushed to DRAM too.
const CIPHER_STACK: usize = 16 << 10;
/// How often a thread that finds every workspace in use gives way to their users before it sleeps. If
/// all slept at once, a core would stand idle while one of them woke.
const YIELDS: usize = 1000;

/// All the workspaces of one signer.
pub(crate) struct Workspaces {
    all: Vec<Workspace>,
    idle: Mutex<Vec<usize>>,
    returned: Condvar,
}

struct Workspace {
    /// A wipe takes it away.
    heap: Mutex<Option<Heap>>,
    /// The one that was used last comes last.
    images: Mutex<Vec<Image>>,
}

struct Image {
    /// Its place in the memory.
    offset: usize,
    /// The place of the stored key that it was made from, unless it is empty.
    source: Option<usize>,
    key: KeyObject,
}

/// A workspace for one thread. Dropping it wipes its heap.
pub(crate) struct InUse<'all> {
    owner: &'all Workspaces,
    index: usize,
}

impl Workspaces {
    /// `count` workspaces with room for `images` each, from `offset` in the memory on. Also returns
    /// where that room ends. Nothing else may write there, for an image holds OpenSSL's pointers.
    pub(crate) fn new(count: usize, images: usize, offset: usize) -> io::Result<(Self, usize)> {
        let place = |index: usize| offset + index * Heap::LONGEST_IMAGE;
        let workspace = |row: usize| {
            let image = |column| Image {
                offset: place(row * images + column),
                source: None,
                key: KeyObject::default(),
            };
            Ok(Workspace {
                heap: Mutex::new(Some(Heap::new()?)),
                images: Mutex::new((0..images).map(image).collect()),
            })
        };
        let workspaces = Self {
            all: (0..count).map(workspace).collect::<io::Result<_>>()?,
            idle: Mutex::new((0..count).collect()),
            returned: Condvar::new(),
        };
        Ok((workspaces, place(count * images)))
    }

    /// Waits until one is idle.
    pub(crate) fn take(&self) -> InUse<'_> {
        let none_is_idle = |_: &usize| self.idle.lock().is_empty();
        (0..YIELDS)
            .take_while(none_is_idle)
            .for_each(|_| std::thread::yield_now());
        let mut idle = self.idle.lock();
        self.returned.wait_while(&mut idle, |idle| idle.is_empty());
        let index = idle.pop().expect("one is idle");
        InUse { owner: self, index }
    }

    /// Forgets every image. No workspace may be in use.
    pub(crate) fn discard_images(&self, memory: &EncryptedMemory) -> Result<(), AccessError> {
        for workspace in &self.all {
            for image in workspace.images.lock().iter_mut() {
                image.source = None;
                let first = image.offset / PAGE_SIZE;
                memory.discard(first..first + Heap::LONGEST_IMAGE / PAGE_SIZE)?;
            }
        }
        Ok(())
    }

    /// Wipes every heap for good. It waits only for arithmetic that has begun.
    pub(crate) fn destroy(&self) {
        for workspace in &self.all {
            drop(workspace.heap.lock().take());
        }
    }
}

impl InUse<'_> {
    /// Signs with the key that is stored at `source` in the memory, whose public half is `public`.
    pub(crate) fn sign(
        &self,
        memory: &EncryptedMemory,
        (source, public): (Range<usize>, &PublicKey),
        signing: &Signing,
    ) -> Result<Vec<u8>, Refusal> {
        let mut images = self.owner.all[self.index].images.lock();
        let own = |image: &Image| image.source == Some(source.start);
        let found = images.iter().position(own);
        images[found.unwrap_or(0)..].rotate_left(1);
        let image = images.last_mut().expect("there is room for one");
        // Unless all goes well, the next signature starts from the stored key.
        image.source = None;
        let from = if found.is_some() {
            image.offset..image.offset + Heap::image_len(&image.key.blocks)
        } else {
            image.key = KeyObject::default();
            source.clone()
        };
        let signature = scrubbed_to::<CIPHER_STACK, _>(|| {
            let mut opened = memory.buffer(from.len())?;
            opened.load(0..from.len(), from.start)?;
            let key = &mut image.key;
            let signature = self.with_heap(|heap| {
                scrubbed_to::<ARITHMETIC_STACK, _>(|| sign_in(heap, key, opened, public, signing))
            })??;
            let mut packed = self.pack(memory, key)?;
            let len = packed.len();
            packed.store(0..len, image.offset)?;
            Ok::<_, Refusal>(signature)
        })?;
        image.source = Some(source.start);
        Ok(signature)
    }

    /// Signs with the Ed25519 seed that is stored at `source`. OpenSSL has no call for it that keeps
    /// clear of its caches. ring's works on the stack alone, so there is no image.
    pub(crate) fn sign_ed25519(
        &self,
        memory: &EncryptedMemory,
        source: Range<usize>,
        message: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        scrubbed_to::<CIPHER_STACK, _>(|| {
            let mut seed = memory.buffer(source.len())?;
            seed.load(0..source.len(), source.start)?;
            self.before_any_wipe(|| {
                scrubbed_to::<ARITHMETIC_STACK, _>(|| {
                    let key =
                        Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| Refusal::Failed)?;
                    seed.check()?;
                    drop(seed);
                    Ok(key.sign(message).as_ref().to_vec())
                })
            })?
        })
    }

    /// Runs `work` unless there has been a wipe, and makes one wait for it.
    pub(crate) fn before_any_wipe<T>(&self, work: impl FnOnce() -> T) -> Result<T, AccessError> {
        self.with_heap(|_| work())
    }

    /// Moves `key` out of the heap, into a buffer of whole pages.
    fn pack<'m>(
        &self,
        memory: &'m EncryptedMemory,
        key: &KeyObject,
    ) -> Result<Buffer<'m>, Refusal> {
        let len = Heap::image_len(&key.blocks).next_multiple_of(PAGE_SIZE);
        if len > Heap::LONGEST_IMAGE {
            return Err(Refusal::Failed);
        }
        let mut packed = memory.buffer(len)?;
        self.with_heap(|heap| {
            heap.pack(&key.blocks, &mut packed);
            heap.wipe();
        })?;
        Ok(packed)
    }

    /// A wipe waits for `work`, which must therefore wait for nothing. After a wipe it is not run.
    fn with_heap<T>(&self, work: impl FnOnce(&mut Heap) -> T) -> Result<T, AccessError> {
        let mut heap = self.owner.all[self.index].heap.lock();
        heap.as_mut().map(work).ok_or(AccessError::Wiped)
    }
}

/// `opened` has the image of `key` or, if that has none, its stored form.
fn sign_in(
    heap: &mut Heap,
    key: &mut KeyObject,
    opened: Buffer<'_>,
    public: &PublicKey,
    signing: &Signing,
) -> Result<Vec<u8>, Refusal> {
    if key.blocks.is_empty() {
        heap.put_key(&opened);
    } else {
        heap.unpack(&key.blocks, &opened);
    }
    opened.check()?;
    drop(opened);
    // SAFETY: the image is authentic, was copied whole, and is what this workspace last packed for
    // this key.
    unsafe { key.sign(heap, public, signing) }.ok_or(Refusal::Failed)
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        // It fails only if there is no heap left to wipe.
        let _ = self.with_heap(Heap::wipe);
        self.owner.idle.lock().push(self.index);
        self.owner.returned.notify_one();
    }
}

/// The signer's own accesses fail for no other cause.
impl From<AccessError> for Refusal {
    fn from(_: AccessError) -> Self {
        Self::Locked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workspace_that_is_in_use_loses_its_heap_too() {
        let workspaces = Workspaces::new(2, 1, 0).unwrap().0;
        let in_use = workspaces.take();
        assert_eq!(in_use.with_heap(|heap| heap.put_key(b"key")), Ok(()));
        workspaces.destroy();
        for workspace in [in_use, workspaces.take()] {
            assert_eq!(workspace.with_heap(|_| ()), Err(AccessError::Wiped));
        }
    }
}
