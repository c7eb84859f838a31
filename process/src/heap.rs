//! Allocates from an encrypted memory. The books are kept outside it, so they cause no faults.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{fmt, slice};

use memory_backend::{ActionError, Config, EncryptedMemory, Memory, PAGE_SIZE, SetupError, Stats};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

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
pub struct Heap(Arc<Shared>);

struct Shared {
    memory: EncryptedMemory,
    /// Whatever is free holds zeros.
    ranges: Mutex<RangeAllocator<usize>>,
}

impl Heap {
    /// A heap of `capacity` bytes, with a Clear of `clear_pages` pages.
    pub fn new(capacity: usize, clear_pages: usize) -> Result<Self, HeapError> {
        let size = capacity.checked_next_multiple_of(PAGE_SIZE);
        let mut config = Config::new(size.ok_or(SetupError::Size(capacity))?);
        config.clear_pages = clear_pages;
        let memory = with_signals_blocked(|| EncryptedMemory::new(config))?;
        let ranges = Mutex::new(RangeAllocator::new(0..memory.size()));
        Ok(Self(Arc::new(Shared { memory, ranges })))
    }

    /// Allocates `len` zeros.
    pub fn bytes(&self, len: usize) -> Result<Bytes, HeapError> {
        let size = len.max(1).checked_next_multiple_of(ALIGNMENT);
        let size = size.filter(|&size| size <= self.0.memory.size());
        let range = size.and_then(|size| self.0.ranges.lock().allocate_range(size).ok());
        Ok(Bytes {
            heap: self.clone(),
            range: range.ok_or(HeapError::Full(len))?,
            len,
        })
    }

    /// Empties Clear. Pages come back when they are next touched.
    pub fn seal(&self) -> Result<(), HeapError> {
        Ok(self.0.memory.seal()?)
    }

    /// Destroys the keys and Clear, as a process should before it ends. A thread that then touches
    /// the heap waits for ever.
    pub fn wipe(&self) {
        // A thread that is stuck on a TPM wipes its own stack when it comes back.
        let _ = self.0.memory.wipe();
    }

    /// Reads the counters.
    pub fn stats(&self) -> Stats {
        self.0.memory.stats()
    }
}

/// The pager's threads inherit the mask. A handler that ran on one of them could wait for itself.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid `sigset_t`, and the calls write only to these two.
    let before = unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        before
    };
    let result = work();
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    result
}

/// Bytes in a [`Heap`]. Dropping them wipes them.
pub struct Bytes {
    heap: Heap,
    range: Range<usize>,
    len: usize,
}

impl Bytes {
    /// The first byte. No reference to the bytes is made.
    pub fn start(&self) -> *mut u8 {
        self.heap.0.memory.as_ptr().wrapping_add(self.range.start)
    }

    /// Changes the length, filling with zeros. The bytes may move, but stay inside the heap.
    pub fn resize(&mut self, len: usize) -> Result<(), HeapError> {
        let kept = len.min(self.len);
        if len <= self.range.len() {
            self.clear(self.range.start + kept..self.range.start + self.len);
            self.len = len;
        } else {
            let mut larger = self.heap.bytes(len)?;
            // The copy passes through vector registers.
            memory_backend::scrubbed_to::<256, _>(|| larger[..kept].copy_from_slice(self));
            *self = larger;
        }
        Ok(())
    }

    /// Whole pages are discarded, and no page enters Clear.
    fn clear(&self, range: Range<usize>) {
        static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
        let memory = &self.heap.0.memory;
        let head = range.start..range.start.next_multiple_of(PAGE_SIZE).min(range.end);
        let tail = (range.end - range.end % PAGE_SIZE).max(head.end)..range.end;
        // These fail only after a wipe.
        let _ = memory.discard(head.end / PAGE_SIZE..tail.start / PAGE_SIZE);
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            let _ = memory.write(part.start, &ZEROS[..part.len()]);
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is this value's alone, and its clone of the heap keeps it mapped.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

/// Shows the length alone.
impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Bytes({} bytes)", self.len)
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        self.clear(self.range.clone());
        self.heap.0.ranges.lock().free_range(self.range.clone());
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
