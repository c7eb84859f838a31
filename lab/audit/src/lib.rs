//! What an image of a host's RAM gives away of a known pattern: in plaintext ([`scan`]), and to an
//! attacker who knows cryptvmm's layout and has nothing but the image ([`Attack`]).
//!
//! It shares no code with the memory that it attacks.
//!
//! ```
//! use std::io::Cursor;
//!
//! let image = b"16 bytes of text".repeat(512);
//! assert_eq!(audit::scan(&image[..], b"16 bytes of text")?.pages, 2);
//! let attack = audit::Attack::on(Cursor::new(image))?;
//! assert_eq!(attack.decrypt(b"16 bytes of text")?, 0);
//! # Ok::<(), std::io::Error>(())
//! ```
#![forbid(unsafe_code)]

mod attack;
mod report;
mod scan;

pub use attack::Attack;
pub use report::{Bounds, Expected, Findings, Report};
pub use scan::{Found, scan};

const PAGE_SIZE: usize = 4096;
