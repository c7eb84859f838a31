//! Encrypted memory for ordinary programs.
//!
//! A program that knows which of its bytes are secret keeps them in a [`Heap`]:
//!
//! ```
//! let heap = process::Heap::new(16 << 20, 128)?;
//! let mut key = heap.bytes(32)?;
//! key.fill(7);
//! heap.seal()?;
//! assert_eq!((heap.stats().resident, heap.stats().crypt), (0, 1));
//! assert_eq!(*key, [7; 32]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `capi/` is the same for C. `preload/` encrypts all of an unmodified program, and [`launch`] has
//! what it shares with `cryptvmm exec`.

mod heap;
pub mod launch;
mod sys;

pub use heap::{ALIGNMENT, Bytes, Heap, HeapError};
