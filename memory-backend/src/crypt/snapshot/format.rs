//! The layout of a snapshot's file. Once released, a version's layout never changes.
//!
//! ```text
//! | header | wrapped key | proof | state, tag | records | padding | seals | padding | pages |
//! ```

use ring::digest::{Context, SHA256};

use crate::crypt::key::{ExpandedKey, KEY_BYTES, Key, SEAL_BYTES, Seal, TAG_BYTES};
use crate::crypt::nonce::Nonces;
use crate::units::{SECTION_PAGES, page_count};
use crate::{ActionError, Fatal, PAGE_SIZE};

const VERSION: u32 = 1;
pub(super) const MAGIC: &[u8; 16] = b"cryptvmm memory\n";
const FIELD_BYTES: usize = 40;
pub(super) const HEADER_BYTES: usize = FIELD_BYTES + 32;
pub(crate) const RECORD_BYTES: usize = 64;
/// For the wrapped key and for the state, so that a damaged length cannot exhaust the host.
const LONGEST_PART: usize = 64 << 20;

/// The nonces under the snapshot's key. Each section's record has the next.
pub(super) const PROOF: u64 = 0;
pub(super) const STATE: u64 = 1;
const FIRST_RECORD: u64 = 2;

/// The sizes from which every offset follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) pages: usize,
    pub(super) wrapped_len: usize,
    pub(super) state_len: usize,
}

impl Layout {
    /// Reads a header, whose checksum the caller then compares with that of [`Self::header`].
    pub(super) fn parse(header: &[u8; HEADER_BYTES]) -> Result<Self, SnapshotError> {
        let narrow = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| header[at + byte]));
        let wide = |at: usize| usize::from_le_bytes(std::array::from_fn(|byte| header[at + byte]));
        if narrow(16) > VERSION {
            return Err(SnapshotError::Newer(narrow(16)));
        }
        let layout = Self {
            wrapped_len: narrow(20) as usize,
            pages: wide(24),
            state_len: wide(32),
        };
        let possible = Some(layout).filter(Self::is_possible);
        possible.ok_or(SnapshotError::Damaged("header"))
    }

    pub(super) fn is_possible(&self) -> bool {
        page_count(self.pages.saturating_mul(PAGE_SIZE)).is_ok()
            && self.wrapped_len.max(self.state_len) <= LONGEST_PART
    }

    /// The header, which is also the associated data of the proof and the state.
    pub(super) fn header(&self, wrapped_key: &[u8]) -> Vec<u8> {
        let mut header = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &self.wrapped_len.to_le_bytes()[..4],
            &self.pages.to_le_bytes(),
            &self.state_len.to_le_bytes(),
        ]
        .concat();
        let mut checksum = Context::new(&SHA256);
        checksum.update(&header);
        checksum.update(wrapped_key);
        header.extend(checksum.finish().as_ref());
        header
    }

    pub(crate) fn sections(&self) -> usize {
        self.pages.div_ceil(SECTION_PAGES)
    }

    pub(super) fn proof_at(&self) -> usize {
        HEADER_BYTES + self.wrapped_len
    }

    pub(super) fn record_at(&self, section: usize) -> usize {
        self.proof_at() + self.state_len + 2 * TAG_BYTES + section * RECORD_BYTES
    }

    pub(crate) fn seal_at(&self, page: usize) -> u64 {
        (self.record_at(self.sections()).next_multiple_of(PAGE_SIZE) + page * SEAL_BYTES) as u64
    }

    pub(crate) fn page_at(&self, page: usize) -> u64 {
        self.seal_at(self.pages).next_multiple_of(PAGE_SIZE as u64) + (page * PAGE_SIZE) as u64
    }

    pub(crate) fn len(&self) -> u64 {
        self.page_at(self.pages)
    }
}

/// Which pages of a section the file has, and the section's key, sealed.
pub(crate) struct Record(pub(crate) [u8; RECORD_BYTES]);

impl Record {
    const KEY_AT: usize = SECTION_PAGES / 8;
    const TAG_AT: usize = Self::KEY_AT + KEY_BYTES;

    /// Bit n of `present` stands for the section's page n. Sections must come in rising order.
    pub(in crate::crypt) fn seal(
        cipher: &ExpandedKey<'_>,
        nonces: &Nonces,
        section: usize,
        present: u128,
        mut key: Key<'_>,
    ) -> Result<Self, Fatal> {
        let nonce = nonces.skip_to(FIRST_RECORD + section as u64)?;
        let present = present.to_le_bytes();
        let seal = cipher.seal(nonce, &present, key.expose_mut())?;
        let mut bytes = [0; RECORD_BYTES];
        bytes[..Self::KEY_AT].copy_from_slice(&present);
        bytes[Self::KEY_AT..Self::TAG_AT].copy_from_slice(key.expose());
        bytes[Self::TAG_AT..].copy_from_slice(&seal.tag);
        Ok(Self(bytes))
    }

    /// The key, unless the record is damaged or another section's.
    pub(crate) fn open<'s>(&self, cipher: &ExpandedKey<'s>, section: usize) -> Option<Key<'s>> {
        let seal = Seal {
            nonce: FIRST_RECORD + section as u64,
            tag: self.at(Self::TAG_AT),
        };
        let mut key = Key::zeros(cipher.stack);
        *key.expose_mut() = self.at(Self::KEY_AT);
        let is_sound = cipher.open(&seal, &self.present().to_le_bytes(), key.expose_mut());
        is_sound.then_some(key)
    }

    pub(crate) fn present(&self) -> u128 {
        u128::from_le_bytes(self.at(0))
    }

    fn at<const N: usize>(&self, start: usize) -> [u8; N] {
        std::array::from_fn(|byte| self.0[start + byte])
    }
}

/// Why a snapshot was not saved or loaded. The memory that was being saved is unharmed.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    /// The file is of another kind.
    #[error("it is not the memory file of a cryptvmm snapshot")]
    NotASnapshot,
    /// A later release wrote the file.
    #[error(
        "it has format version {0}, and this cryptvmm reads only up to {known}: upgrade cryptvmm",
        known = VERSION
    )]
    Newer(u32),
    /// The file's end is missing.
    #[error("it is cut short: it has {found} bytes of at least {needed}")]
    Cut {
        /// The length of the file.
        found: u64,
        /// What its header calls for.
        needed: u64,
    },
    /// The named part is not as it was written.
    #[error("its {0} is damaged")]
    Damaged(&'static str),
    /// The key is not this snapshot's.
    #[error("that is not the key of this snapshot")]
    WrongKey,
    /// Another snapshot of this memory is being written.
    #[error("another snapshot is being saved")]
    Busy,
    /// The memory was locked or wiped meanwhile, or has pinned pages.
    #[error(transparent)]
    Memory(#[from] ActionError),
    /// The file cannot be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
