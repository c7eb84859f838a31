//! The keys of the sections.
//!
//! ```text
//!              first page sealed           used
//!   no key  --------------------->  cold  ------>  warm
//!           <---------------------        <------
//!            last page leaves Crypt     idle, or over the bound
//! ```
//!
//! A cold key is only a random salt; a warm one has been derived from that and the memory's key,
//! and is in RAM. With a bound of no warm keys, a key is only ever on the stack of a thread that is using it.

mod fork;
mod fork_copy;
#[cfg(feature = "test-hooks")]
mod hooks;
mod root;
pub(crate) mod shared_root;
mod snapshot;
mod tpm;
mod warm;
mod warm_table;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use super::key::{Key, random};
use super::nonce::{Nonce, Nonces};
use super::snapshot::RECORD_BYTES;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::{Scrubbed, scrubbed};
use crate::sys::sync::Mutex;
use crate::units::SECTION_PAGES;
use crate::{ActionError, Fatal, PAGE_SIZE, Protection, SetupError};
use fork_copy::ForkCopy;
use root::{Root, SALT_BYTES, SECRET_BYTES, Unlocked};
use warm_table::Warm;

pub(crate) struct Keys {
    /// All that a lock must keep: the root's secret, each section's salt, and what snapshots need.
    pub(super) vault: Mapping,
    /// Present while a `fork` is under way.
    fork_copy: Option<ForkCopy>,
    root: Root,
    unlocked: Unlocked,
    warm: Warm,
    /// The memory's `own` sections and then, after a restore, as many that are inherited.
    sections: Box<[Mutex<Section>]>,
    own: usize,
    /// One counter for all pages.
    nonces: Nonces,
    /// Milliseconds since the start, as the keeper last set them.
    pub(crate) clock: AtomicU64,
    /// Held by the one rekey in progress, which has the one place for a retiring key.
    rekeying: Mutex<()>,
    is_destroyed: AtomicBool,
}

#[derive(Default)]
struct Section {
    crypt_pages: u8,
    is_warm: bool,
    is_queued: bool,
    /// Used since its last turn in the queue of warm keys.
    is_recent: bool,
    seals: u32,
    /// Counts the keys that the section has had.
    generation: u64,
    /// During a rekey, pages with a lower nonce are still under the retiring key.
    boundary: u64,
    made_at: u64,
    used_at: u64,
}

/// Names one key of one section.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyId {
    Current { section: usize, generation: u64 },
    Retiring { section: usize, boundary: u64 },
}

impl Keys {
    /// Call it once swap has been ruled out.
    pub(crate) fn new(
        pages: usize,
        protection: &Protection,
        inherits: bool,
    ) -> Result<Self, SetupError> {
        let own = pages.div_ceil(SECTION_PAGES);
        let inherited = if inherits { own } else { 0 };
        let (sections, bytes) = (own + inherited, salt_at(own) + inherited * RECORD_BYTES);
        let no_room = SetupError::during("map the keys");
        let vault = Mapping::for_secret(bytes.div_ceil(PAGE_SIZE)).map_err(&no_room)?;
        Ok(Self {
            unlocked: Unlocked::new(),
            root: scrubbed(|stack| Root::new(stack, &protection.key_root, &vault))?,
            vault,
            fork_copy: None,
            warm: Warm::new(sections, protection.warm_limit()).map_err(&no_room)?,
            sections: (0..sections).map(|_| Mutex::default()).collect(),
            own,
            nonces: Nonces::starting_at(1),
            clock: AtomicU64::new(0),
            rekeying: Mutex::new(()),
            is_destroyed: AtomicBool::new(false),
        })
    }

    pub(crate) fn sections(&self) -> usize {
        self.sections.len()
    }

    /// A section's pages in Crypt, and whether its key is warm.
    pub(crate) fn usage(&self, index: usize) -> (usize, bool) {
        let section = self.sections[index].lock();
        (section.crypt_pages.into(), section.is_warm)
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        self.vault.len() + self.warm.metadata_bytes() + size_of_val(&*self.sections)
    }

    /// Counts `page` into Crypt, making its section's key if it is the first.
    pub(crate) fn retain(&self, page: usize) -> Result<(), Fatal> {
        let index = page / SECTION_PAGES;
        let mut section = self.sections[index].lock();
        if section.crypt_pages == 0 {
            self.replace(index, &mut section)?;
        }
        section.crypt_pages += 1;
        if section.is_warm {
            self.warm.exposed.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Counts `page` out of Crypt, destroying its section's key if it was the last.
    pub(crate) fn release(&self, page: usize) {
        let index = page / SECTION_PAGES;
        let mut section = self.sections[index].lock();
        section.crypt_pages -= 1;
        if section.is_warm {
            self.warm.exposed.fetch_sub(1, Relaxed);
        }
        if section.crypt_pages == 0 {
            self.cool(index, &mut section);
            match self.inherited_by(index) {
                Some(own) => self.destroy_inherited(own),
                None => self.vault.wipe_bytes(salt_at(index), SALT_BYTES),
            }
        }
    }

    /// The key and the new nonce with which to seal a page that is counted in Crypt.
    pub(crate) fn for_sealing(&self, page: usize) -> (KeyId, Nonce) {
        let index = page / SECTION_PAGES;
        let mut section = self.sections[index].lock();
        section.seals = section.seals.saturating_add(1);
        // Under the section's lock, so that the nonce tells which side of a rekey the key is on.
        let nonce = self.nonces.next();
        (self.key_for(index, &mut section, nonce.number()), nonce)
    }

    /// The key that sealed `page` with `nonce`.
    pub(crate) fn for_opening(&self, page: usize, nonce: u64) -> KeyId {
        let index = page / SECTION_PAGES;
        self.key_for(index, &mut self.sections[index].lock(), nonce)
    }

    fn key_for(&self, section: usize, state: &mut Section, nonce: u64) -> KeyId {
        (state.used_at, state.is_recent) = (self.clock.load(Relaxed), true);
        let (boundary, generation) = (state.boundary, state.generation);
        if nonce < boundary {
            KeyId::Retiring { section, boundary }
        } else {
            KeyId::Current {
                section,
                generation,
            }
        }
    }

    /// The key `id`, which a locked page needs. Hold that page's lock throughout.
    pub(super) fn get<'s>(&self, stack: Scrubbed<'s>, id: KeyId) -> Result<Key<'s>, Fatal> {
        let key = match id {
            KeyId::Retiring { .. } => self.warm.retiring(stack),
            KeyId::Current {
                section,
                generation,
            } => match self.warm_up(stack, section)? {
                (key, state) if state.generation == generation => key,
                // A rekey began meanwhile. It cannot end before it has had the caller's page.
                _ => self.warm.retiring(stack),
            },
        };
        self.check_alive().map(|()| key)
    }

    /// A thread that a wipe gave up waiting for must not go on, perhaps under a key of zeros.
    pub(super) fn check_alive(&self) -> Result<(), Fatal> {
        match self.is_destroyed.load(SeqCst) {
            true => Err(Fatal::Crypto("find a key")),
            false => Ok(()),
        }
    }

    /// Whether the section has a key that is too old or too much used.
    pub(crate) fn is_worn(&self, index: usize, protection: &Protection) -> bool {
        let section = self.sections[index].lock();
        let age = self.clock.load(Relaxed).saturating_sub(section.made_at);
        section.crypt_pages > 0
            && (u128::from(age) >= protection.rekey_after.as_millis()
                || section.seals >= protection.rekey_after_seals.get())
    }

    /// Gives a section a new key, if it has one. `reseal` must lock each of the section's pages in
    /// turn, and seal again those in Crypt; the old key is then destroyed.
    pub(crate) fn rekey(
        &self,
        index: usize,
        reseal: impl FnOnce() -> Result<(), Fatal>,
    ) -> Result<bool, Fatal> {
        let _one_at_a_time = self.rekeying.lock();
        let mut section = self.sections[index].lock();
        if section.crypt_pages == 0 {
            return Ok(false);
        }
        let was_warm = section.is_warm;
        scrubbed(|stack| {
            let old = self.current(stack, index, &section);
            old.map(|old| self.warm.set_retiring(&old))
        })?;
        section.boundary = self.nonces.bound();
        scrubbed(|_| self.replace(index, &mut section))?;
        drop(section);

        reseal()?;
        let mut section = self.sections[index].lock();
        (section.boundary, section.seals) = (0, 0);
        self.warm.wipe_retiring();
        if !was_warm {
            self.cool(index, &mut section);
        }
        Ok(true)
    }

    /// Gives the section a new, cold key.
    fn replace(&self, index: usize, section: &mut Section) -> Result<(), Fatal> {
        self.cool(index, section);
        self.vault.write(salt_at(index), &random::<SALT_BYTES>()?);
        section.generation += 1;
        (section.seals, section.made_at) = (0, self.clock.load(Relaxed));
        Ok(())
    }

    /// The section's key, which stays as warm or cold as it is.
    fn current<'s>(
        &self,
        stack: Scrubbed<'s>,
        index: usize,
        section: &Section,
    ) -> Result<Key<'s>, Fatal> {
        if section.is_warm {
            return Ok(self.warm.get(stack, index));
        } else if let Some(own) = self.inherited_by(index) {
            return self.inherited(stack, own);
        }
        let mut salt = [0; SALT_BYTES];
        self.vault.read(salt_at(index), &mut salt);
        self.root.derive(stack, &self.vault, &salt)
    }

    /// For a lock: afterwards the vault is all that the keys depend on.
    pub(super) fn leave_root(&self, stack: Scrubbed<'_>) {
        self.root.take_key(stack, &self.vault);
        self.unlocked.set(false);
    }

    /// For an unlock, once the vault is back. If it fails, the vault is empty again.
    pub(super) fn join_root(&self, stack: Scrubbed<'_>) -> Result<(), ActionError> {
        self.unlocked.set(true);
        let joined = self.root.give_key(stack, &self.vault);
        joined.inspect_err(|_| self.empty_vault())
    }

    /// Undoes the start of an unlock.
    pub(crate) fn empty_vault(&self) {
        self.vault.wipe(self.vault.all());
        self.unlocked.set(false);
    }

    /// Takes no lock, so that it works after a panic.
    pub(crate) fn destroy(&self) {
        self.is_destroyed.store(true, SeqCst);
        self.vault.wipe(self.vault.all());
        self.warm.destroy();
        self.fork_copy.iter().for_each(ForkCopy::wipe);
    }

    /// The last part of a wipe, which may wait for a TPM.
    pub(crate) fn unload_root(&self) {
        self.root.unload();
    }
}

/// The locked pages that the keys of a memory of `pages` pages take.
pub(crate) fn vault_pages(pages: usize) -> usize {
    let sections = pages.div_ceil(SECTION_PAGES);
    salt_at(sections).div_ceil(PAGE_SIZE) + warm_table::pages(sections)
}

fn salt_at(section: usize) -> usize {
    snapshot::END + section * SALT_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Keys {
        pub(crate) fn revealed(&self, id: KeyId) -> Result<[u8; 32], Fatal> {
            scrubbed(|stack| self.get(stack, id).map(|key| *key.expose()))
        }
    }

    fn key_of(keys: &Keys, page: usize) -> [u8; 32] {
        keys.revealed(keys.for_sealing(page).0).unwrap()
    }

    #[test]
    fn a_section_has_its_own_key_from_its_first_page_to_its_last() {
        let keys = Keys::new(256, &Protection::with_root(crate::KeyRoot::Memory), false).unwrap();
        let stored = || {
            let mut salt = [0; SALT_BYTES];
            keys.vault.read(salt_at(0), &mut salt);
            (salt, scrubbed(|stack| *keys.warm.get(stack, 0).expose()))
        };
        assert_eq!(stored(), Default::default());

        for page in [0, 127, 128] {
            keys.retain(page).unwrap();
        }
        let first = key_of(&keys, 0);
        assert_eq!(stored().1, first);
        assert_eq!(first, key_of(&keys, 127));
        assert_ne!(first, key_of(&keys, 128));

        keys.release(0);
        assert_eq!(key_of(&keys, 127), first);
        keys.release(127);
        assert_eq!(stored(), Default::default());
        keys.retain(0).unwrap();
        assert_ne!(key_of(&keys, 0), first);
    }

    #[test]
    fn one_decayed_bit_anywhere_in_the_prekey_gives_another_key() {
        let keys = Keys::new(1, &Protection::with_root(crate::KeyRoot::Memory), false).unwrap();
        keys.retain(0).unwrap();
        let cold = Section::default();
        let derive = || scrubbed(|stack| *keys.current(stack, 0, &cold).unwrap().expose());
        let key = derive();
        for offset in (0..16 << 10).step_by(127) {
            let mut byte = [0];
            keys.vault.read(offset, &mut byte);
            keys.vault.write(offset, &[byte[0] ^ 1]);
            assert_ne!(derive(), key);
            keys.vault.write(offset, &byte);
        }
        assert_eq!(derive(), key);
    }

    #[test]
    fn a_key_named_before_a_rekey_is_the_same_key_during_it() {
        let keys = Keys::new(1, &Protection::with_root(crate::KeyRoot::Memory), false).unwrap();
        keys.retain(0).unwrap();
        let (id, nonce) = keys.for_sealing(0);
        let old = keys.revealed(id).unwrap();
        let during = || {
            assert_eq!(keys.revealed(id)?, old);
            assert_eq!(keys.revealed(keys.for_opening(0, nonce.number()))?, old);
            assert_ne!(key_of(&keys, 0), old);
            Ok(())
        };
        assert!(keys.rekey(0, during).unwrap());
        scrubbed(|stack| assert_eq!(keys.warm.retiring(stack).expose(), &[0; 32]));
    }

    #[test]
    fn destroyed_keys_seal_nothing() {
        let keys = Keys::new(1, &Protection::with_root(crate::KeyRoot::Memory), false).unwrap();
        keys.retain(0).unwrap();
        keys.destroy();
        assert!(keys.revealed(keys.for_sealing(0).0).is_err());
    }
}
