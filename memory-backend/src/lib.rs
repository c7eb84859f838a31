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
//! The exception is for bytes that are no secret, if [`Config::public_pages`] allows it.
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

#[forbid(unsafe_code)]
mod crypt;
#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
pub mod host;
#[forbid(unsafe_code)]
mod memory;
#[forbid(unsafe_code)]
mod policy;
#[forbid(unsafe_code)]
mod region;
#[forbid(unsafe_code)]
pub mod space;
#[forbid(unsafe_code)]
mod stats;
mod sys;
#[forbid(unsafe_code)]
mod units;

pub use crypt::choice::{KeyRoot, NotARoot};
pub use crypt::key::LockKey;
pub use crypt::protection::Protection;
pub use crypt::public::{KernelCode, Origin, PublicFiles};
pub use crypt::snapshot::{Restore, Snapshot, SnapshotError};
pub use error::{AccessError, ActionError, Fatal, NoKeyDevice, ResizeError, SetupError};
pub use memory::plain::PlainMemory;
pub use memory::{Buffer, MAX_BUFFER, Memory};
pub use policy::Policy;
pub use policy::advice::{Advice, Forecast, Seen};
pub use policy::budget::{default_clear_pages, min_clear_pages};
pub use policy::range::ClearRange;
pub use policy::replay::{Replay, replay};
pub use policy::thrashing::{Thrash, Thrashing};
pub use region::config::Config;
pub use region::encrypted::EncryptedMemory;
#[cfg(feature = "test-hooks")]
pub use region::hooks;
pub use region::recency::Recency;
pub use region::save::Saving;
pub use region::watch::AdviceError;
pub use stats::{Custody, Stats, WipedBy};
pub use sys::key_page::KeyPage;
pub use sys::scrub::{scrubbed_deeply, scrubbed_to};
pub use sys::secret::Secret;
pub use sys::spin::Spinner;
pub use sys::uffd::Paging;
pub use units::{PAGE_SIZE, SECTION_PAGES, key_section};
