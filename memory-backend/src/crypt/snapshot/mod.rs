//! Saves a memory to a file, and makes new memories from that file, with no plaintext on the way.
//!
//! The file has the arena's ciphertext as it is, and the section keys sealed under a key of the
//! snapshot's own. A restored memory *inherits* those pages: each is read from the file at its first
//! use. Inherited keys only open, and the new memory seals under a new root, so clones of one
//! snapshot never share a key to seal with. `docs/snapshot-format.md` has the layout.

mod format;
mod front;
mod load;

use std::io;

pub(crate) use format::{RECORD_BYTES, Record};
pub(crate) use front::Front;
pub(crate) use load::SnapshotFile;
pub use load::{Restore, Snapshot};

use crate::ActionError;

/// Why a snapshot was not saved or loaded. The memory that was being saved is unharmed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// The file is of another kind.
    #[error("it is not the memory file of a cryptvmm snapshot")]
    NotASnapshot,
    /// A later release wrote the file.
    #[error(
        "it has format version {0}, and this cryptvmm reads only up to {known}: upgrade cryptvmm",
        known = format::VERSION
    )]
    Newer(u32),
    /// The file's end is missing.
    #[error("it is cut short: it has {found} bytes of at least {needed}")]
    Cut {
        /// The length of the file.
        found: u64,
        /// What its header calls for.
        needed: u64,
    },
    /// The named part is not as it was written.
    #[error("its {0} is damaged")]
    Damaged(&'static str),
    /// The key is not this snapshot's.
    #[error("that is not the key of this snapshot")]
    WrongKey,
    /// Another snapshot of this memory is being written.
    #[error("another snapshot is being saved")]
    Busy,
    /// The memory was locked or wiped meanwhile, or has pinned pages.
    #[error(transparent)]
    Memory(#[from] ActionError),
    /// The file cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}
