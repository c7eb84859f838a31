//! Memory that stays encrypted but for a bounded working set.
//!
//! An [`EncryptedMemory`] is an ordinary range of addresses. Each of its pages is *zero* (no
//! storage), *Clear* (mapped plaintext) or *Crypt* (ciphertext in the arena):
//!
//! ```text
//!            fault                      evict: unmap, then seal
//!   zero ------------>  Clear  ----------------------------------->  Crypt
//!        <------------         <-----------------------------------
//!      evict, all zeros                   fault: open, then map
//! ```
//!
//! Every frame that can hold plaintext counts against one budget, [`Config::clear_pages`].
//! A [`Buffer`] reads and writes pages without bringing them into Clear.
//! A [`space::Space`] gives the same protection to the mappings of a whole process.
//!
//! ```
//! use memory_backend::{Config, EncryptedMemory, Memory};
//!
//! let memory = EncryptedMemory::new(Config::new(64 << 20))?;
//! memory.write(4096, b"a secret")?;
//! assert_eq!((memory.stats().crypt, memory.stats().resident), (1, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accessor;
mod advice;
mod arena;
mod bounce;
mod budget;
mod cipher;
mod config;
mod encrypted;
mod engine;
mod error;
mod evictor;
mod gate;
#[cfg(feature = "test-hooks")]
pub mod hooks;
pub mod host;
mod keeper;
mod keys;
mod lock;
mod memory;
mod mover;
mod pager;
mod pages;
mod plain;
mod policy;
mod pool;
mod recency;
mod secret;
mod slots;
mod snapshot;
pub mod space;
mod stats;
mod sys;
mod trace;
mod wipe;

pub use advice::{Advice, AdviceError, Forecast};
pub use budget::{default_clear_pages, min_clear_pages};
pub use config::{Config, KeyRoot, Paging, Protection};
pub use encrypted::EncryptedMemory;
pub use error::{AccessError, ActionError, Fatal, ResizeError, SetupError};
pub use lock::LockKey;
pub use memory::{Buffer, MAX_BUFFER, Memory};
pub use plain::PlainMemory;
pub use policy::{Policy, Replay, replay};
pub use recency::Recency;
pub use secret::Secret;
pub use snapshot::{Restore, Saving, Snapshot, SnapshotError};
pub use stats::Stats;
pub use sys::scrub::{scrubbed_deeply, scrubbed_to};

/// The unit of paging and of sealing, in bytes.
pub const PAGE_SIZE: usize = 4096;
