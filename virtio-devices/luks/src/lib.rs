//! LUKS2 disks with AES-XTS, as `cryptsetup` makes and reads them.
//!
//! A guest can write any header to a plain disk, so every length and every cost in one is bounded.
//! Section numbers in comments are those of the LUKS2 On-Disk Format Specification.
//!
//! Keys pass through the heap, so the program's allocator should wipe what is freed.
#![forbid(unsafe_code)]

mod amend;
mod create;
mod disk;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;
mod header;
mod length;
mod metadata;
mod origin;
mod slot;
#[cfg(test)]
mod tests;
mod token;
mod xts;

pub use amend::Writes;
pub use create::{DATA_OFFSET, Formatted, NewSlot, format};
pub use disk::{ReadAt, TOKEN_TYPE};
pub use error::Error;
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_header;
pub use header::{Header, KeySlot};
pub use length::{grows, record_of_length, record_of_size};
pub use metadata::Layout;
pub use origin::{Origin, UNFINISHED};
pub use token::Token;
pub use xts::{KEY_BYTES, Xts, runs_of_data};
