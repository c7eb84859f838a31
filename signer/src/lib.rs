//! Signs with private keys that are plaintext only while they sign.
//!
//! ```text
//!   nginx, ssh --> PKCS#11 module --> socket --> serve --> Signer --> libcrypto
//!                                                            |
//!                                                     EncryptedMemory
//! ```
//!
//! The arithmetic is the system's OpenSSL, which gets a heap of ours for each operation. What it
//! leaves there is sealed into an encrypted memory, and that heap and the stack are wiped.
//!
//! `unsafe` is in `openssl`, and in the one call with which `workspace` vouches for a heap.

#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
mod files;
#[forbid(unsafe_code)]
pub mod key_file;
#[forbid(unsafe_code)]
mod lock;
mod openssl;
#[forbid(unsafe_code)]
mod server;
#[forbid(unsafe_code)]
mod store;
#[forbid(unsafe_code)]
pub mod wire;
mod workspace;

pub use error::Error;
pub use files::{MODULE, install_module};
pub use lock::Locker;
pub use openssl::{PrivateKey, Unprotected};
pub use server::serve;
pub use store::Signer;
