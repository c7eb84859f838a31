//! Ways for tests to look inside and to do damage. Only the `test-hooks` feature builds them.

pub mod types;

pub use crate::crypt::masked::{Secrets, mask};
use crate::{EncryptedMemory, PAGE_SIZE};

impl EncryptedMemory {
    /// What the arena holds for `page`.
    pub fn hook_ciphertext(&self, page: usize) -> Vec<u8> {
        let mut bytes = vec![0; PAGE_SIZE];
        let read = self.engine.crypt.arena.read(page, &mut bytes);
        read.expect("the arena works");
        bytes
    }

    /// Overwrites what the arena holds for `page`.
    pub fn hook_set_ciphertext(&self, page: usize, bytes: &[u8]) {
        let written = self.engine.crypt.arena.write(page, bytes);
        written.expect("the arena works");
    }

    /// The pages that the kernel says are mapped.
    pub fn hook_mapped_pages(&self) -> Vec<usize> {
        let mut pages = Vec::new();
        let listed = self
            .engine
            .clear
            .pool
            .mapping()
            .for_each_present(|page| pages.push(page));
        listed.expect("mincore works on a live mapping");
        pages
    }

    /// Whether `page` is public now.
    pub fn hook_is_public(&self, page: usize) -> bool {
        self.engine.clear.pages.lock(page).public().is_some()
    }

    /// The bytes in which the root's secret, the salts and the warm keys are kept.
    pub fn hook_vault(&self) -> Vec<u8> {
        self.engine.crypt.keys.stored()
    }

    /// Whether anything is kept under the key of a lock.
    pub fn hook_has_parcels(&self) -> bool {
        self.engine.locker.keeps_anything()
    }

    /// The secrets to search for.
    pub fn hook_secrets(&self) -> Secrets {
        self.engine.crypt.keys.secrets()
    }

    /// Makes the pager panic at the next fault: no plan fits a batch that is below the slowest pace.
    pub fn hook_panic_on_fault(&self) {
        let mut budget = self.engine.clear.pool.usage().budget;
        budget.batch = 1;
        self.engine.clear.aim_at(budget);
    }
}
