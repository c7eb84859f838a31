//! Where ciphertext rests: one page for each page of the memory, and its nonce and tag beside it.

use std::io;

use crate::PAGE_SIZE;
use crate::pages::Page;
use crate::sys::mapping::Mapping;

const SEAL_BYTES: usize = 24;

/// What it takes, besides the key, to open a page.
#[derive(Default)]
pub(crate) struct Seal {
    /// Zero only if the page has no ciphertext.
    pub(crate) nonce: u64,
    pub(crate) tag: [u8; 16],
}

/// Holds nothing secret, so it is never locked and may be swapped.
pub(crate) struct Arena {
    pub(crate) ciphertext: Mapping,
    seals: Mapping,
}

impl Arena {
    pub(crate) fn new(pages: usize) -> io::Result<Self> {
        let ciphertext = Mapping::anonymous(pages)?;
        ciphertext.prefer(libc::MADV_HUGEPAGE)?;
        ciphertext.prefer(libc::MADV_DONTFORK)?;
        let seals = Mapping::anonymous((pages * SEAL_BYTES).div_ceil(PAGE_SIZE))?;
        Ok(Self { ciphertext, seals })
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        self.seals.len()
    }

    pub(crate) fn store(&self, page: &Page<'_>, ciphertext: &[u8], seal: &Seal) {
        self.ciphertext.write(page.number() * PAGE_SIZE, ciphertext);
        self.set_seal(page, seal);
    }

    pub(crate) fn load(&self, page: &Page<'_>, ciphertext: &mut [u8]) -> Seal {
        self.ciphertext.read(page.number() * PAGE_SIZE, ciphertext);
        self.seal(page)
    }

    /// Gives up the page's storage, if it has any.
    pub(crate) fn discard(&self, page: &Page<'_>) -> io::Result<()> {
        if self.seal(page).nonce == 0 {
            return Ok(());
        }
        self.set_seal(page, &Seal::default());
        self.ciphertext.release(page.number()..page.number() + 1)
    }

    fn seal(&self, page: &Page<'_>) -> Seal {
        let (mut nonce, mut tag) = ([0; 8], [0; 16]);
        let at = page.number() * SEAL_BYTES;
        self.seals.read(at, &mut nonce);
        self.seals.read(at + nonce.len(), &mut tag);
        let nonce = u64::from_ne_bytes(nonce);
        Seal { nonce, tag }
    }

    fn set_seal(&self, page: &Page<'_>, seal: &Seal) {
        let at = page.number() * SEAL_BYTES;
        let nonce = seal.nonce.to_ne_bytes();
        self.seals.write(at, &nonce);
        self.seals.write(at + nonce.len(), &seal.tag);
    }
}
