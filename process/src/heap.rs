//! Allocates from an encrypted memory. The books are kept outside it, so they cause no faults.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memory_backend::{ActionError, Config, EncryptedMemory, PAGE_SIZE, SetupError, Stats};
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::sys::{Block, Pool};

/// Every allocation starts at a multiple of this.
pub const ALIGNMENT: usize = 16;

/// Why a [`Heap`] cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HeapError {
    /// The host or the settings do not allow an encrypted memory.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// No free range is long enough.
    #[error("the encrypted heap has no room for {0} bytes: give it a larger capacity")]
    Full(usize),
    /// Clear cannot be emptied.
    #[error(transparent)]
    Seal(#[from] ActionError),
}

/// A heap of which only Clear is plaintext. Clones share it, and it is wiped when the last clone
/// and the last [`Bytes`] are dropped.
///
/// A child of `fork` inherits none of it, and is killed if it touches it.
#[derive(Clone)]
pub struct Heap(Arc<Pool>);

impl Heap {
    /// A heap of `capacity` bytes, with a Clear of `clear_pages` pages.
    pub fn new(capacity: usize, clear_pages: usize) -> Result<Self, HeapError> {
        let size = capacity.checked_next_multiple_of(PAGE_SIZE);
        let mut config = Config::new(size.ok_or(SetupError::Size(capacity))?);
        config.clear_pages = clear_pages;
        let memory = with_signals_blocked(|| EncryptedMemory::new(config))?;
        Ok(Self(Arc::new(Pool::new(memory))))
    }

    /// Allocates `len` zeros.
    pub fn bytes(&self, len: usize) -> Result<Bytes, HeapError> {
        let size = len.max(1).checked_next_multiple_of(ALIGNMENT);
        let block = size.and_then(|size| Block::new(&self.0, size));
        let block = block.ok_or(HeapError::Full(len))?;
        Ok(Bytes { block, len })
    }

    /// Empties Clear. Pages come back when they are next touched.
    pub fn seal(&self) -> Result<(), HeapError> {
        Ok(self.0.memory().seal()?)
    }

    /// Destroys the keys and Clear, as a process should before it ends. A thread that then touches
    /// the heap waits for ever. It fails if a thread is stuck on a TPM, since that thread's stack
    /// may hold a key until it comes back.
    pub fn wipe(&self) -> Result<(), HeapError> {
        Ok(self.0.memory().wipe()?)
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        self.0.memory().stats()
    }
}

/// The pager's threads inherit the mask. A handler that ran on one of them could wait for itself.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    let _ = before.and_then(|before| before.thread_set_mask());
    result
}

/// Bytes in a [`Heap`]. Dropping them wipes them.
pub struct Bytes {
    block: Block,
    len: usize,
}

impl Bytes {
    /// The first byte. No reference to the bytes is made.
    pub fn start(&self) -> *mut u8 {
        self.block.start()
    }

    /// Changes the length, filling with zeros. The bytes may move, but stay inside the heap.
    pub fn resize(&mut self, len: usize) -> Result<(), HeapError> {
        let kept = len.min(self.len);
        if len <= self.block.len() {
            self.block.clear(kept..self.len);
            self.len = len;
        } else {
            let mut larger = Heap(self.block.pool().clone()).bytes(len)?;
            // The copy passes through vector registers.
            memory_backend::scrubbed_to::<256, _>(|| larger[..kept].copy_from_slice(self));
            *self = larger;
        }
        Ok(())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block.bytes()[..self.len]
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block.bytes_mut()[..self.len]
    }
}

/// Shows the length alone.
impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Bytes({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_as_vectors_do_within_the_bound() {
        let heap = Heap::new(16 << 20, 128).unwrap();
        let mut rng = fastrand::Rng::with_seed(61);
        let mut live: Vec<(Bytes, Vec<u8>)> = Vec::new();
        for _ in 0..1500 {
            let longest = [40, 9000, 60_000][rng.usize(..3)];
            let (len, which) = (rng.usize(..longest), rng.usize(..live.len().max(1)));
            match rng.u8(..10) {
                _ if live.len() < 100 => live.push((heap.bytes(len).unwrap(), vec![0; len])),
                0..3 => drop(live.swap_remove(which)),
                3..9 => {
                    live[which].0.resize(len).unwrap();
                    live[which].1.resize(len, 0);
                }
                _ => heap.seal().unwrap(),
            }
            for (bytes, model) in live.iter_mut().skip(which).take(2) {
                assert!(**bytes == **model && bytes.start().addr().is_multiple_of(ALIGNMENT));
                rng.fill(model);
                bytes.copy_from_slice(model);
            }
        }
        assert!(live.iter().all(|(bytes, model)| **bytes == **model));
        assert!(heap.stats().peak <= 128 && heap.stats().crypt > 0);
        live.clear();
        assert!(heap.bytes(16 << 20).unwrap().iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_full_heap_says_so_and_loses_nothing() {
        let heap = Heap::new(8192, 128).unwrap();
        let mut bytes = heap.bytes(5000).unwrap();
        bytes.fill(9);
        for len in [6000, usize::MAX] {
            assert!(matches!(bytes.resize(len), Err(HeapError::Full(_))));
        }
        assert_eq!(*bytes, [9; 5000]);
        assert!(Heap::new(8192, 127).is_err() && Heap::new(usize::MAX, 128).is_err());
    }
}
