//! Seals pages into the arena and opens them again, with AES-256-GCM.
//!
//! The nonce comes from one counter for all pages, so no key meets a nonce twice. The page's
//! number is associated data, so ciphertext opens only where it was sealed.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::arena::Arena;
use super::key::ExpandedKey;
use super::keys::{KeyId, Keys};
use super::pages::{Mapped, Unmapped};
use super::snapshot::SnapshotFile;
use crate::sys::scrub::{Scrubbed, scrubbed};
use crate::units::is_zero;
use crate::{Fatal, Protection, Restore, SetupError, Stats};

/// The sealed part of a memory.
pub(crate) struct Crypt {
    pub(crate) arena: Arena,
    pub(crate) keys: Keys,
    pub(crate) pages: AtomicUsize,
    snapshot: Option<SnapshotFile>,
}

impl Crypt {
    pub(crate) fn new(
        pages: usize,
        protection: &Protection,
        restore: Option<Restore>,
    ) -> Result<Self, SetupError> {
        let arena = Arena::new(pages, protection.arena_file.as_deref())?;
        let keys = Keys::new(pages, protection, restore.is_some())?;
        let inherit =
            |restore| scrubbed(|stack| keys.inherit(stack, restore)).map_err(std::io::Error::other);
        let inherited = restore.as_ref().map_or(Ok(0), inherit);
        Ok(Self {
            pages: AtomicUsize::new(inherited.map_err(SetupError::during("take in the keys"))?),
            arena,
            keys,
            snapshot: restore.map(|restore| restore.snapshot),
        })
    }

    /// The snapshot that has the ciphertext of `page`, if the page is in Crypt and the arena lacks it.
    pub(crate) fn snapshot_of(&self, page: &Unmapped<'_>) -> Option<&SnapshotFile> {
        let is_inherited = |_: &_| page.is_sealed() && !self.arena.has(page);
        self.snapshot.as_ref().filter(is_inherited)
    }

    /// Lends out a cipher, and afterwards scrubs what it left on the stack and in registers.
    pub(crate) fn with_cipher<T>(&self, work: impl FnOnce(&mut Cipher<'_>) -> T) -> T {
        scrubbed(|stack| {
            work(&mut Cipher {
                crypt: self,
                stack,
                key: None,
            })
        })
    }

    /// For a page that is about to be mapped.
    pub(crate) fn enter_clear<'table>(&self, mut page: Unmapped<'table>) -> Mapped<'table> {
        self.forget(&mut page);
        page.into_mapped()
    }

    /// Makes `page` a zero page, and leaves its ciphertext for the next seal to overwrite.
    pub(crate) fn forget(&self, page: &mut Unmapped<'_>) {
        if page.is_sealed() {
            self.keys.release(match self.snapshot_of(page) {
                Some(_) => self.keys.as_inherited(page.number()),
                None => page.number(),
            });
            self.pages.fetch_sub(1, Ordering::Relaxed);
        }
        page.set_zero();
    }

    /// Makes `page` a zero page, which has no storage.
    pub(crate) fn discard(&self, page: &mut Unmapped<'_>) -> Result<(), Fatal> {
        self.forget(page);
        self.arena.discard(page)
    }

    pub(crate) fn count_into(&self, stats: &mut Stats) {
        let (warm_keys, exposed) = self.keys.exposure();
        stats.crypt += self.pages.load(Ordering::Relaxed);
        stats.warm_keys += warm_keys;
        stats.exposed += exposed;
        stats.metadata_bytes += self.arena.metadata_bytes() + self.keys.metadata_bytes();
    }
}

/// Keeps the last key expanded, since the pages of a batch mostly share a section.
pub struct Cipher<'s> {
    crypt: &'s Crypt,
    stack: Scrubbed<'s>,
    key: Option<(KeyId, ExpandedKey<'s>)>,
}

impl<'s> Cipher<'s> {
    pub(crate) fn stack(&self) -> Scrubbed<'s> {
        self.stack
    }

    /// Makes `frame` the contents of `page`, and leaves no plaintext in it.
    pub fn seal(&mut self, page: &mut Unmapped<'_>, frame: &mut [u8]) -> Result<(), Fatal> {
        let crypt = self.crypt;
        if is_zero(frame) {
            return crypt.discard(page);
        }
        if crypt.snapshot_of(page).is_some() {
            crypt.forget(page);
        }
        if !page.is_sealed() {
            crypt.keys.retain(page.number())?;
            crypt.pages.fetch_add(1, Ordering::Relaxed);
            page.set_sealed();
        }
        let (id, nonce) = crypt.keys.for_sealing(page.number());
        let seal = self.key(id)?.seal(nonce, &aad(page), frame)?;
        crypt.arena.store(page, frame, &seal)
    }

    /// Fills `frame` with the contents of a Crypt page, which stays Crypt.
    pub(crate) fn open(&mut self, page: &Unmapped<'_>, frame: &mut [u8]) -> Result<(), Fatal> {
        let (crypt, number) = (self.crypt, page.number());
        let (seal, counted_as, damage) = match crypt.snapshot_of(page) {
            Some(snapshot) => (
                snapshot.load(number, frame)?,
                crypt.keys.as_inherited(number),
                Fatal::BadSnapshot(number),
            ),
            None => (
                crypt.arena.load(page, frame)?,
                number,
                Fatal::BadTag(number),
            ),
        };
        let key = self.key(crypt.keys.for_opening(counted_as, seal.nonce))?;
        let is_sound = key.open(&seal, &aad(page), frame);
        is_sound.then_some(()).ok_or(damage)
    }

    fn key(&mut self, id: KeyId) -> Result<&ExpandedKey<'s>, Fatal> {
        let keys = &self.crypt.keys;
        self.key.take_if(|(cached, _)| *cached != id);
        let (_, key) = match &mut self.key {
            Some(cached) => keys.check_alive().map(|()| cached)?,
            none => none.insert((id, keys.get(self.stack, id)?.expand()?)),
        };
        Ok(key)
    }
}

fn aad(page: &Unmapped<'_>) -> [u8; 8] {
    (page.number() as u64).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use aes_gcm::aead::{Aead, KeyInit, Payload};

    use super::*;
    use crate::PAGE_SIZE;
    use crate::crypt::pages::PageTable;

    fn crypt() -> (Crypt, PageTable) {
        let crypt = Crypt::new(512, &Protection::with_root(crate::KeyRoot::Memory), None).unwrap();
        (crypt, PageTable::new(512, |_| 0))
    }

    #[test]
    fn an_independent_aes_gcm_opens_every_seal_and_no_nonce_repeats() {
        let (crypt, table) = crypt();
        let mut rng = fastrand::Rng::with_seed(2);
        let mut nonces = HashSet::new();
        crypt.with_cipher(|cipher| {
            for _ in 0..2000 {
                let mut page = table.lock_unmapped(rng.usize(..8) * 64);
                let mut plaintext = vec![0; PAGE_SIZE];
                plaintext[rng.usize(..PAGE_SIZE)] = rng.u8(1..);
                cipher.seal(&mut page, &mut plaintext.clone()).unwrap();

                let mut stored = vec![0; PAGE_SIZE];
                let seal = crypt.arena.load(&page, &mut stored).unwrap();
                assert!(nonces.insert(seal.nonce));
                stored.extend(seal.tag);
                let id = crypt.keys.for_opening(page.number(), seal.nonce);
                let key = crypt.keys.revealed(id).unwrap();
                let payload = Payload {
                    msg: &stored,
                    aad: &page.number().to_le_bytes(),
                };
                let mut nonce = [0; 12];
                nonce[..8].copy_from_slice(&seal.nonce.to_le_bytes());
                let opened = aes_gcm::Aes256Gcm::new(&key.into()).decrypt(&nonce.into(), payload);
                assert!(opened.unwrap() == plaintext);
                // Keys die and are made again under the cipher's cached one.
                if rng.bool() {
                    crypt.forget(&mut page);
                }
            }
        });
    }

    /// Whether half of a section's key is left on the stack after `run` has sealed a page.
    fn key_is_left_on_the_stack(run: fn(&Crypt, &mut Unmapped<'_>, &mut [u8])) -> bool {
        #[inline(never)]
        fn well_below_the_caller(work: &mut dyn FnMut()) {
            let padding = [0u8; 16 << 10];
            work();
            std::hint::black_box(&padding);
        }
        let search = move || {
            let (crypt, table) = crypt();
            let (mut frame, mut stack) = (vec![7; PAGE_SIZE], vec![0; 256 << 10]);
            let memory = File::open("/proc/self/mem").unwrap();
            let top = std::ptr::from_ref(&memory).addr();
            well_below_the_caller(&mut || run(&crypt, &mut table.lock_unmapped(0), &mut frame));
            let bottom = (top - stack.len()) as u64;
            memory.read_exact_at(&mut stack, bottom).unwrap();
            let key = crypt.keys.revealed(crypt.keys.for_sealing(0).0).unwrap();
            stack
                .windows(16)
                .any(|w| *w == key[..16] || *w == key[16..])
        };
        std::thread::spawn(search).join().unwrap()
    }

    #[test]
    fn no_key_is_left_on_the_stack() {
        assert!(!key_is_left_on_the_stack(|crypt, page, frame| {
            crypt.with_cipher(|cipher| {
                cipher.seal(page, frame).unwrap();
                cipher.open(page, frame).unwrap();
            });
        }));
        // The control: the same work with no scrub.
        assert!(key_is_left_on_the_stack(|crypt, page, frame| {
            let (stack, key) = (Scrubbed::falsely(), None);
            Cipher { crypt, stack, key }.seal(page, frame).unwrap();
        }));
    }
}
