//! Saves a memory to a file, and makes new memories from that file, with no plaintext on the way.
//!
//! The file has the arena's ciphertext as it is, and the section keys sealed under a key of the
//! snapshot's own. A restored memory *inherits* those pages: each is read from the file at its first
//! use. Inherited keys only open, and the new memory seals under a new root, so clones of one
//! snapshot never share a key to seal with. `docs/snapshot-format.md` has the layout.

mod format;
mod front;
mod load;

pub use format::SnapshotError;
pub(crate) use format::{RECORD_BYTES, Record};
pub(crate) use front::Front;
pub(crate) use load::SnapshotFile;
pub use load::{Restore, Snapshot};
