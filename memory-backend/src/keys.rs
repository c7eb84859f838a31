//! The root and the keys of the sections.
//!
//! A section's key is HKDF-SHA256 of the root, under a random salt. Salt and key are made when the
//! section's first page is sealed and destroyed when its last page leaves Crypt. Everything here
//! that handles a key must run inside [`scrubbed`], for ring wipes nothing.

use std::io;

use parking_lot::Mutex;
use ring::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};

use crate::sys::mapping::Mapping;
use crate::sys::scrub::scrubbed;
use crate::{Fatal, PAGE_SIZE};

/// Pages that share a key: 512 KiB.
pub(crate) const SECTION_PAGES: usize = 128;
const KEY_BYTES: usize = 32;
const SALT_BYTES: usize = 16;
const ENTRY_BYTES: usize = KEY_BYTES + SALT_BYTES;

pub(crate) struct Keys {
    /// The root, then each section's key and salt.
    pub(crate) vault: Mapping,
    sections: Box<[Mutex<Section>]>,
}

#[derive(Default)]
struct Section {
    crypt_pages: u8,
    /// Counts the keys that the section has had.
    generation: u64,
}

/// Names one key of one section.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyId {
    section: usize,
    generation: u64,
}

impl Keys {
    /// Makes room for the keys. Call [`Self::make_root`] once swap has been ruled out.
    pub(crate) fn new(pages: usize) -> io::Result<Self> {
        let vault_pages = vault_pages(pages);
        let vault = Mapping::secret(vault_pages).or_else(|_| {
            let vault = Mapping::for_plaintext(vault_pages)?;
            // A limit too low for the vault is too low for the memory, where it is reported.
            let _ = vault.lock();
            io::Result::Ok(vault)
        })?;
        let sections = pages.div_ceil(SECTION_PAGES);
        Ok(Self {
            vault,
            sections: (0..sections).map(|_| Mutex::default()).collect(),
        })
    }

    pub(crate) fn make_root(&self) -> Result<(), Fatal> {
        scrubbed(|| random::<KEY_BYTES>().map(|root| self.vault.write(0, &root)))
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        self.vault.len() + size_of_val(&*self.sections)
    }

    /// Counts `page` into Crypt, making its section's key if it is the first.
    pub(crate) fn retain(&self, page: usize) -> Result<(), Fatal> {
        let index = page / SECTION_PAGES;
        let mut section = self.sections[index].lock();
        if section.crypt_pages == 0 {
            self.derive(index)?;
            section.generation += 1;
        }
        section.crypt_pages += 1;
        Ok(())
    }

    /// Counts `page` out of Crypt, destroying its section's key if it was the last.
    pub(crate) fn release(&self, page: usize) {
        let index = page / SECTION_PAGES;
        let mut section = self.sections[index].lock();
        section.crypt_pages -= 1;
        if section.crypt_pages == 0 {
            self.vault.write(entry(index), &[0; ENTRY_BYTES]);
        }
    }

    /// The key of a page that is counted in Crypt.
    pub(crate) fn id(&self, page: usize) -> KeyId {
        let section = page / SECTION_PAGES;
        let generation = self.sections[section].lock().generation;
        KeyId {
            section,
            generation,
        }
    }

    pub(crate) fn expand(&self, id: KeyId) -> Result<LessSafeKey, Fatal> {
        UnboundKey::new(&AES_256_GCM, &self.bytes(id))
            .map(LessSafeKey::new)
            .map_err(|_| Fatal::Crypto("expand a key"))
    }

    pub(crate) fn bytes(&self, id: KeyId) -> [u8; KEY_BYTES] {
        let mut key = [0; KEY_BYTES];
        self.vault.read(entry(id.section), &mut key);
        key
    }

    fn derive(&self, section: usize) -> Result<(), Fatal> {
        let (mut root, mut key) = ([0; KEY_BYTES], [0; KEY_BYTES]);
        self.vault.read(0, &mut root);
        let salt = random::<SALT_BYTES>()?;
        Salt::new(HKDF_SHA256, &salt)
            .extract(&root)
            .expand(&[b"cryptvmm section key"], &AES_256_GCM)
            .and_then(|output| output.fill(&mut key))
            .map_err(|_| Fatal::Crypto("derive a key"))?;
        self.vault.write(entry(section), &key);
        self.vault.write(entry(section) + KEY_BYTES, &salt);
        Ok(())
    }
}

/// The size of the vault for a memory of `pages` pages.
pub(crate) fn vault_pages(pages: usize) -> usize {
    entry(pages.div_ceil(SECTION_PAGES)).div_ceil(PAGE_SIZE)
}

fn entry(section: usize) -> usize {
    KEY_BYTES + section * ENTRY_BYTES
}

fn random<const N: usize>() -> Result<[u8; N], Fatal> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Fatal::Crypto("get random bytes"))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_has_its_own_key_from_its_first_page_to_its_last() {
        let keys = Keys::new(256).unwrap();
        keys.make_root().unwrap();
        let key_of = |page| keys.bytes(keys.id(page));
        assert_eq!(key_of(0), [0; 32]);

        for page in [0, 127, 128] {
            keys.retain(page).unwrap();
        }
        let first = key_of(0);
        assert_ne!(first, [0; 32]);
        assert_eq!(first, key_of(127));
        assert_ne!(first, key_of(128));

        keys.release(0);
        assert_eq!(key_of(127), first);
        keys.release(127);
        assert_eq!(key_of(127), [0; 32]);
        keys.retain(0).unwrap();
        assert_ne!(key_of(0), first);
    }
}
