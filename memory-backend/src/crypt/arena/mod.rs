//! Where ciphertext rests: one page for each page of the memory, and its nonce and tag beside it.

mod file;

use std::io;
use std::ops::Range;
use std::path::Path;

use super::key::{SEAL_BYTES, Seal};
use super::pages::Unmapped;
use crate::sys::mapping::Mapping;
use crate::{Fatal, PAGE_SIZE, SetupError};
use file::ArenaFile;

/// Holds nothing secret, so it is never locked and may be swapped.
pub(crate) struct Arena {
    store: Store,
    seals: Mapping,
}

enum Store {
    Memory(Mapping),
    File(ArenaFile),
}

impl Arena {
    pub(crate) fn new(pages: usize, file: Option<&Path>) -> Result<Self, SetupError> {
        let failed = SetupError::during("map the arena");
        let in_memory = || {
            let ciphertext = Mapping::anonymous(pages)?;
            ciphertext.prefer(libc::MADV_HUGEPAGE)?;
            ciphertext.prefer(libc::MADV_DONTFORK).map(|()| ciphertext)
        };
        Ok(Self {
            store: match file {
                Some(path) => Store::File(ArenaFile::create(path, pages)?),
                None => Store::Memory(in_memory().map_err(&failed)?),
            },
            seals: Mapping::anonymous((pages * SEAL_BYTES).div_ceil(PAGE_SIZE)).map_err(&failed)?,
        })
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        self.seals.len()
    }

    pub(crate) fn store(
        &self,
        page: &Unmapped<'_>,
        bytes: &[u8],
        seal: &Seal,
    ) -> Result<(), Fatal> {
        self.set_seal(page, seal);
        self.write(page.number(), bytes)
    }

    pub(crate) fn load(&self, page: &Unmapped<'_>, bytes: &mut [u8]) -> Result<Seal, Fatal> {
        self.read(page.number(), bytes).map(|()| self.seal(page))
    }

    pub(crate) fn has(&self, page: &Unmapped<'_>) -> bool {
        self.seal(page).nonce != 0
    }

    /// Destroys the page's ciphertext, if it has any.
    pub(crate) fn discard(&self, page: &Unmapped<'_>) -> Result<(), Fatal> {
        static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
        if !self.has(page) {
            return Ok(());
        }
        self.set_seal(page, &Seal::default());
        match &self.store {
            Store::Memory(mapping) => (mapping.release(page.number()..page.number() + 1))
                .map_err(Fatal::during("release ciphertext")),
            // A hole would give up the block that was reserved.
            Store::File(_) => self.write(page.number(), &ZEROS),
        }
    }

    /// Gets the frames for the ciphertext of `pages` now. A failure is left to the first write.
    pub(crate) fn populate(&self, pages: Range<usize>) {
        if let Store::Memory(mapping) = &self.store {
            let _ = mapping.populate(pages);
        }
    }

    /// Frees the ciphertext of `pages`, none of which is in Crypt.
    pub(crate) fn release(&self, pages: Range<usize>) -> io::Result<()> {
        match &self.store {
            Store::Memory(mapping) => mapping.release(pages),
            Store::File(_) => Ok(()),
        }
    }

    /// Lets a child of `fork` inherit the ciphertext.
    pub(crate) fn pass_to_children(&self) -> io::Result<()> {
        match &self.store {
            Store::Memory(mapping) => mapping.prefer(libc::MADV_DOFORK),
            Store::File(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub(crate) fn remove_file(&self) {
        if let Store::File(file) = &self.store {
            file.remove();
        }
    }

    pub(crate) fn read(&self, page: usize, bytes: &mut [u8]) -> Result<(), Fatal> {
        match &self.store {
            Store::Memory(mapping) => mapping.read(page * PAGE_SIZE, bytes),
            Store::File(file) => file.read(page, bytes).map_err(Fatal::ArenaFile)?,
        }
        Ok(())
    }

    pub(crate) fn write(&self, page: usize, bytes: &[u8]) -> Result<(), Fatal> {
        match &self.store {
            Store::Memory(mapping) => mapping.write(page * PAGE_SIZE, bytes),
            Store::File(file) => file.write(page, bytes).map_err(Fatal::ArenaFile)?,
        }
        Ok(())
    }

    fn seal(&self, page: &Unmapped<'_>) -> Seal {
        let mut bytes = [0; SEAL_BYTES];
        self.seals.read(page.number() * SEAL_BYTES, &mut bytes);
        Seal::from_bytes(&bytes)
    }

    fn set_seal(&self, page: &Unmapped<'_>, seal: &Seal) {
        self.seals
            .write(page.number() * SEAL_BYTES, &seal.to_bytes());
    }
}
