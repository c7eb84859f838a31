//! Keeps the keys of a long command as a VM keeps its disks': sealed, and opened for each piece of work.

use luks::{KEY_BYTES, Layout, Xts};
use memory_backend::{
    Config, EncryptedMemory, KeyRoot, Memory, PAGE_SIZE, Secret, scrubbed_deeply,
};

use super::CommandError;

pub(super) struct SealedKeys {
    /// Only its accessor is used, so its Clear stays empty.
    memory: EncryptedMemory,
    lens: Vec<usize>,
}

impl SealedKeys {
    pub(super) fn new(root: &KeyRoot) -> Result<Self, CommandError> {
        let mut config = Config::new(PAGE_SIZE);
        config.protection.key_root = root.clone();
        let (memory, lens) = (EncryptedMemory::new(config)?, Vec::new());
        Ok(Self { memory, lens })
    }

    /// Returns its number.
    pub(super) fn seal(&mut self, key: Secret) -> Result<usize, CommandError> {
        self.memory.write(self.lens.len() * KEY_BYTES, &key)?;
        self.lens.push(key.len());
        Ok(self.lens.len() - 1)
    }

    /// `work` runs on stack that is then scrubbed.
    pub(super) fn with<T>(
        &self,
        number: usize,
        work: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, CommandError> {
        scrubbed_deeply(|| {
            let key = &mut [0; KEY_BYTES][..self.lens[number]];
            self.memory.read(number * KEY_BYTES, key)?;
            Ok(work(key))
        })
    }

    /// The same, with the key expanded, and the tweak of the data at `offset`.
    pub(super) fn with_cipher<T>(
        &self,
        (number, layout): (usize, Layout),
        offset: u64,
        work: impl FnOnce(&Xts, u64) -> T,
    ) -> Result<T, CommandError> {
        let tweak = layout.first_tweak.wrapping_add(offset / 512);
        self.with(number, |key| work(&Xts::new(key, layout.sector), tweak))
    }
}
