//! The system's OpenSSL and the heaps in which it signs, behind safe types.
//!
//! It is loaded when it is first needed, so that no VM carries it, and the distribution keeps it up to
//! date. Signing uses its low-level calls, because those keep a key in no cache of their own.
#![allow(unsafe_code)]

mod heap;
mod library;
mod pkey;
mod sign;
mod workspace;
mod x509;

pub(crate) use heap::LONGEST_KEY;
pub(crate) use pkey::{Pkey, crt_exponent};
pub(crate) use sign::Signing;
pub use sign::Unprotected;
pub(crate) use workspace::Workspaces;
pub(crate) use x509::{Pkcs12, X509};

/// Fails if OpenSSL cannot be loaded.
pub(crate) fn check_library() -> Result<(), crate::Error> {
    library::library().map(drop)
}
