//! Encrypts a disk's sectors in the bounce frames.
//!
//! The key rests in a page of the memory that the guest has no address for, so it is sealed as the
//! guest's pages are. It is opened for each piece of a request, on scrubbed stack.

use std::ops::Range;
use std::sync::Arc;

use luks::{KEY_BYTES, Layout, Xts};
use memory_backend::{AccessError, Buffer, PAGE_SIZE};

use super::SECTOR;
use super::growth::{GROWING_CAPACITY, Growth};
use crate::balloon::Discard;

/// How a disk is encrypted. Sectors that were never written read as zeros. Dropping it destroys its key.
pub struct Encryption {
    pub(super) layout: Layout,
    key_page: usize,
    memory: Arc<dyn Discard>,
    key_bytes: usize,
    pub(super) growth: Option<Growth>,
}

/// Sectors in a buffer, and their offset as the guest sees it.
pub(super) type Sectors = (Range<usize>, u64);

impl Encryption {
    /// The key is at the start of `key_page`, in the `memory` that the device will be given.
    pub fn new(layout: Layout, key_page: usize, memory: Arc<dyn Discard>) -> Self {
        Self {
            layout,
            key_page,
            memory,
            key_bytes: KEY_BYTES,
            growth: None,
        }
    }

    /// For a key that may be shorter than ours.
    pub fn with_key_of(mut self, bytes: usize) -> Self {
        self.key_bytes = bytes;
        self
    }

    /// Makes it far larger than its file. That follows what the guest writes and discards.
    pub fn growing(mut self) -> Self {
        self.growth = Some(Growth::default());
        self
    }

    /// The length of the data, in a file of `len` bytes.
    pub(super) fn len_in(&self, len: u64) -> u64 {
        if self.growth.is_some() {
            return GROWING_CAPACITY;
        }
        let rest = len.saturating_sub(self.layout.offset);
        let len = self.layout.len.map_or(rest, |len| len.min(rest));
        len - len % self.layout.sector as u64
    }

    pub(super) fn encrypt(
        &self,
        buffer: &mut Buffer<'_>,
        all: &[Sectors],
    ) -> Result<(), AccessError> {
        self.for_each(buffer, all, Xts::encrypt)
    }

    pub(super) fn decrypt(
        &self,
        buffer: &mut Buffer<'_>,
        all: &[Sectors],
    ) -> Result<(), AccessError> {
        self.for_each(buffer, all, Xts::decrypt_written)
    }

    fn for_each(
        &self,
        buffer: &mut Buffer<'_>,
        all: &[Sectors],
        work: impl Fn(&Xts, &mut [u8], u64),
    ) -> Result<(), AccessError> {
        if all.is_empty() {
            return Ok(());
        }
        buffer.with_key(self.key_page * PAGE_SIZE, |key: &[u8; KEY_BYTES], bytes| {
            let xts = Xts::new(&key[..self.key_bytes], self.layout.sector);
            for (part, offset) in all {
                let tweak = self.layout.first_tweak.wrapping_add(offset / SECTOR);
                work(&xts, &mut bytes[part.clone()], tweak);
            }
        })
    }
}

impl Drop for Encryption {
    fn drop(&mut self) {
        // It fails after a wipe, or during a lock, when the key stays sealed until the VM's end.
        let _ = self.memory.discard(self.key_page..self.key_page + 1);
    }
}
