//! Reads a snapshot: all but its pages at once, and each page at its first use.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::format::SnapshotError;
use super::format::{HEADER_BYTES, Layout, MAGIC, PROOF, RECORD_BYTES, Record, STATE};
use crate::crypt::key::{ExpandedKey, SEAL_BYTES, Seal, TAG_BYTES};
use crate::sys::scrub::Scrubbed;
use crate::units::SECTION_PAGES;
use crate::{Fatal, PAGE_SIZE, Secret};

/// A snapshot's file, of the right length and with a sound header.
#[derive(Debug)]
pub struct Snapshot {
    snapshot: SnapshotFile,
    wrapped_key: Vec<u8>,
}

/// What [`Config::restore`](crate::Config::restore) takes. It holds the snapshot's key until the
/// memory is made.
pub struct Restore {
    pub(crate) snapshot: SnapshotFile,
    pub(in crate::crypt) key: Secret,
    pub(crate) records: Vec<Record>,
}

/// The pages that a restored memory has not yet sealed itself.
#[derive(Debug)]
pub(crate) struct SnapshotFile {
    file: File,
    layout: Layout,
}

impl Snapshot {
    /// Checks the header. Nothing may write to `file` while a memory made from it lives; it may be
    /// renamed over or deleted.
    pub fn open(file: File) -> Result<Self, SnapshotError> {
        let (found, mut header) = (file.metadata()?.len(), [0; HEADER_BYTES]);
        let len = file.read_at(&mut header, 0)?;
        if len == 0 || !MAGIC.starts_with(&header[..len.min(MAGIC.len())]) {
            return Err(SnapshotError::NotASnapshot);
        }
        let reaches = |needed: u64| match found < needed {
            true => Err(SnapshotError::Cut { found, needed }),
            false => Ok(()),
        };
        reaches(HEADER_BYTES as u64)?;
        let layout = Layout::parse(&header)?;
        reaches(layout.proof_at() as u64)?;
        let mut wrapped_key = vec![0; layout.wrapped_len];
        file.read_exact_at(&mut wrapped_key, HEADER_BYTES as u64)?;
        if layout.header(&wrapped_key) != header {
            return Err(SnapshotError::Damaged("header"));
        }
        reaches(layout.len())?;
        Ok(Self {
            snapshot: SnapshotFile { file, layout },
            wrapped_key,
        })
    }

    /// The size of the memory, in bytes.
    pub fn size(&self) -> usize {
        self.snapshot.size()
    }

    /// The snapshot's key, as whoever saved it had wrapped it.
    pub fn wrapped_key(&self) -> &[u8] {
        &self.wrapped_key
    }

    /// Checks all but the pages, given the bytes of the key. Also returns the saved state.
    pub fn unseal(self, key: &[u8]) -> Result<(Restore, Secret), SnapshotError> {
        let SnapshotFile { file, layout } = &self.snapshot;
        let mut sealed = vec![0; layout.record_at(layout.sections()) - layout.proof_at()];
        file.read_exact_at(&mut sealed, layout.proof_at() as u64)?;
        let (proof, rest) = sealed.split_at(TAG_BYTES);
        let (ciphertext, rest) = rest.split_at(layout.state_len);
        let (tag, records) = rest.split_at(TAG_BYTES);
        let records = records.as_chunks::<RECORD_BYTES>().0.iter();
        let records: Vec<_> = records.map(|&bytes| Record(bytes)).collect();

        let (mut state, mut kept) = (Secret::new(layout.state_len)?, Secret::new(key.len())?);
        let header = layout.header(&self.wrapped_key);
        Scrubbed::deeply(|stack| {
            kept.copy_from_slice(key);
            let cipher = ExpandedKey::new(stack, key).map_err(|_| SnapshotError::WrongKey)?;
            let opens = |nonce, tag: &[u8], bytes: &mut [u8]| {
                let seal = tag.try_into().map(|tag| Seal { nonce, tag });
                seal.is_ok_and(|seal| cipher.open(&seal, &header, bytes))
            };
            state.copy_from_slice(ciphertext);
            match (opens(PROOF, proof, &mut []), opens(STATE, tag, &mut state)) {
                (true, true) => {}
                (false, false) => return Err(SnapshotError::WrongKey),
                _ => return Err(SnapshotError::Damaged("state")),
            }
            let is_sound = |(section, record): (usize, &Record)| {
                let pages = (layout.pages - section * SECTION_PAGES).min(SECTION_PAGES);
                record.open(&cipher, section).is_some()
                    && record.present().leading_zeros() as usize >= SECTION_PAGES - pages
            };
            match records.iter().enumerate().all(is_sound) {
                true => Ok(()),
                false => Err(SnapshotError::Damaged("table of keys")),
            }
        })?;
        let restore = Restore {
            snapshot: self.snapshot,
            key: kept,
            records,
        };
        Ok((restore, state))
    }
}

impl SnapshotFile {
    pub(crate) fn size(&self) -> usize {
        self.layout.pages * PAGE_SIZE
    }

    pub(crate) fn load(&self, page: usize, ciphertext: &mut [u8]) -> Result<Seal, Fatal> {
        let mut seal = [0; SEAL_BYTES];
        let mut read = || -> io::Result<()> {
            self.file
                .read_exact_at(&mut seal, self.layout.seal_at(page))?;
            self.file
                .read_exact_at(ciphertext, self.layout.page_at(page))
        };
        read().map_err(Fatal::SnapshotFile)?;
        Ok(Seal::from_bytes(&seal))
    }
}
