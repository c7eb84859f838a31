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

mod error;
mod lock;
mod openssl;
mod server;
mod store;
pub mod wire;
mod workspace;

pub use error::Error;
pub use lock::Locker;
pub use openssl::{PrivateKey, Unprotected};
pub use server::serve;
pub use store::Signer;

/// The PKCS#11 module: a shared library.
pub const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcryptvmm_pkcs11.so"));
