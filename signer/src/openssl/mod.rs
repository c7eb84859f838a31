//! The system's OpenSSL, and all the `unsafe` code that it takes.
//!
//! It is loaded when it is first needed, so that no VM carries it, and the distribution keeps it up to
//! date. Signing uses its low-level calls, because those keep a key in no cache of their own.
#![allow(unsafe_code)]

mod heap;
mod import;
mod library;
mod sign;

pub(crate) use heap::Heap;
pub use import::PrivateKey;
pub use sign::Unprotected;
pub(crate) use sign::{KeyObject, Signing};
