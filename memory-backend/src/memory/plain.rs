//! Unencrypted memory behind the same interface: the baseline for every measurement.

use std::ops::Range;

use crate::memory::bounce::BounceReserve;
use crate::memory::{Backing, Sealed, check_range};
use crate::sys::mapping::Mapping;
use crate::units::page_count;
use crate::{AccessError, Memory, PAGE_SIZE, SetupError};

/// Ordinary anonymous memory, in 4 KiB pages like its encrypted twin.
pub struct PlainMemory {
    mapping: Mapping,
    bounce: BounceReserve,
}

impl PlainMemory {
    /// Maps `size` bytes of zeros: a whole number of pages.
    pub fn new(size: usize) -> Result<Self, SetupError> {
        let mapping = Mapping::for_plaintext(page_count(size)?);
        Ok(Self {
            mapping: mapping.map_err(SetupError::during("map memory"))?,
            bounce: BounceReserve::new()?,
        })
    }

    /// Frees the frames of `pages`, which then read as zeros.
    pub fn discard(&self, pages: Range<usize>) -> Result<(), AccessError> {
        let [offset, len] = [pages.start, pages.len()].map(|n| n.saturating_mul(PAGE_SIZE));
        check_range(self, offset, len)?;
        if self.mapping.release(pages.clone()).is_err() {
            self.mapping.zero(pages);
        }
        Ok(())
    }
}

impl Memory for PlainMemory {}

impl Sealed for PlainMemory {
    fn backing(&self) -> &dyn Backing {
        self
    }
}

impl Backing for PlainMemory {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn bounce(&self) -> &BounceReserve {
        &self.bounce
    }

    fn read(&self, offset: usize, out: &mut [u8], _: &mut [u8]) -> Result<bool, AccessError> {
        self.mapping.read(offset, out);
        Ok(false)
    }

    fn write(&self, offset: usize, data: &[u8], _: &mut [u8]) -> Result<bool, AccessError> {
        self.mapping.write(offset, data);
        Ok(false)
    }
}
