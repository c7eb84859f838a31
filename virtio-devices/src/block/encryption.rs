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

/// How a disk is encrypted. Dropping it destroys its key.
pub struct Encryption {
    pub(super) layout: Layout,
    key_page: usize,
    memory: Arc<dyn Discard>,
    is_sparse: bool,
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
            is_sparse: false,
            growth: None,
        }
    }

    /// Makes sectors that were never written read as zeros, and not as noise.
    pub fn sparse(mut self) -> Self {
        self.is_sparse = true;
        self
    }

    /// Makes it sparse, and far larger than its file. That follows what the guest writes and discards.
    pub fn growing(mut self) -> Self {
        self.growth = Some(Growth::default());
        self.sparse()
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
        if !self.is_sparse {
            return self.for_each(buffer, all, Xts::decrypt);
        }
        let sector = self.layout.sector;
        self.for_each(buffer, all, |xts, mut bytes, mut tweak| {
            let is_hole = |sector: &[u8]| sector.iter().all(|&byte| byte == 0);
            while !bytes.is_empty() {
                let starts_with_hole = is_hole(&bytes[..sector]);
                let alike = (bytes.chunks(sector)).take_while(|it| is_hole(it) == starts_with_hole);
                let len = alike.count() * sector;
                let run = bytes.split_off_mut(..len).unwrap_or_default();
                if !starts_with_hole {
                    xts.decrypt(run, tweak);
                }
                tweak = tweak.wrapping_add(len as u64 / SECTOR);
            }
        })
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
            let xts = Xts::new(key, self.layout.sector);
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
