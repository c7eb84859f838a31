//! Crypt: the cipher, the keys, and the places where ciphertext rests. It knows no pager.

pub(crate) mod arena;
pub(crate) mod choice;
pub(crate) mod cipher;
pub(crate) mod key;
pub(crate) mod keys;
pub(crate) mod locked;
#[cfg(feature = "test-hooks")]
pub(crate) mod masked;
pub(crate) mod nonce;
pub(crate) mod pages;
pub(crate) mod protection;
pub(crate) mod public;
pub(crate) mod snapshot;
mod upkeep;
