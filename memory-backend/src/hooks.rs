//! Ways for tests to look inside and to do damage. Only the `test-hooks` feature builds them.

use std::sync::atomic::Ordering::Relaxed;

use crate::{EncryptedMemory, PAGE_SIZE};

impl EncryptedMemory {
    /// What the arena holds for `page`.
    pub fn hook_ciphertext(&self, page: usize) -> Vec<u8> {
        let mut bytes = vec![0; PAGE_SIZE];
        let arena = &self.engine.crypt.arena.ciphertext;
        arena.read(page * PAGE_SIZE, &mut bytes);
        bytes
    }

    /// Overwrites what the arena holds for `page`.
    pub fn hook_set_ciphertext(&self, page: usize, bytes: &[u8]) {
        let arena = &self.engine.crypt.arena.ciphertext;
        arena.write(page * PAGE_SIZE, bytes);
    }

    /// The pages that the kernel says are mapped.
    pub fn hook_mapped_pages(&self) -> Vec<usize> {
        let mut pages = Vec::new();
        let listed = (self.engine.mapping).for_each_present(|page| pages.push(page));
        listed.expect("mincore works on a live mapping");
        pages
    }

    /// The bytes of the root, the salts and the section keys.
    pub fn hook_vault(&self) -> Vec<u8> {
        let vault = &self.engine.crypt.keys.vault;
        let mut bytes = vec![0; vault.len()];
        vault.read(0, &mut bytes);
        bytes
    }

    /// Makes the pager panic at the next fault.
    pub fn hook_panic_on_fault(&self) {
        self.engine.panic_on_fault.store(true, Relaxed);
    }
}
