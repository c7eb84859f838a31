//! Room for a few secret bytes outside the memory.

use std::ops::{Deref, DerefMut, Range};
use std::{fmt, io};

use crate::PAGE_SIZE;
use crate::sys::mapping::Mapping;

/// Bytes that are kept from swap and core dumps, and wiped when they are dropped.
pub struct Secret {
    mapping: Mapping,
    len: usize,
}

impl Secret {
    /// `len` zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        let mapping = Mapping::for_secret(len.div_ceil(PAGE_SIZE).max(1))?;
        Ok(Self { mapping, len })
    }

    /// Overwrites `part` with zeros, in DRAM too.
    ///
    /// # Panics
    /// If `part` is not inside it.
    pub fn wipe(&mut self, part: Range<usize>) {
        let len = self[part.clone()].len();
        self.mapping.wipe_bytes(part.start, len);
    }
}

impl Deref for Secret {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: only `self` reaches the mapping, and it is borrowed while the slice lives.
        &(unsafe { self.mapping.view(self.mapping.all()) })[..self.len]
    }
}

impl DerefMut for Secret {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: only `self` reaches the mapping, and it is borrowed mutably while the slice lives.
        &mut (unsafe { self.mapping.borrow(self.mapping.all()) })[..self.len]
    }
}

/// Shows the length alone.
impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Secret({} bytes)", self.len)
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        self.mapping.wipe(self.mapping.all());
    }
}
