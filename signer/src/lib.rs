//! Signs with private keys that are plaintext only while they sign.
//!
//! ```text
//!   nginx, Java --> PKCS#11 module --> serve -------+
//!   ssh, sshd, git ------------------> serve_agent -+--> Signer --> libcrypto, ring
//!   ApiClient -----------------------> Api ---------+      |
//!                                                    EncryptedMemory
//! ```
//!
//! The arithmetic is the system's OpenSSL, which gets a heap of ours for each operation. What it
//! leaves there is sealed into an encrypted memory, and that heap and the stack are wiped. Ed25519
//! is ring's, and needs only the stack.

#[forbid(unsafe_code)]
mod api;
#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
mod files;
#[forbid(unsafe_code)]
mod key;
#[forbid(unsafe_code)]
pub mod key_file;
#[forbid(unsafe_code)]
mod lock;
#[forbid(unsafe_code)]
mod server;
#[forbid(unsafe_code)]
mod store;
mod sys;
#[forbid(unsafe_code)]
pub mod wire;

pub use api::{Api, ApiClient};
pub use error::Error;
pub use files::{MODULE, install_module};
pub use key::certificates::Certificates;
pub use key::{KeyType, PrivateKey};
pub use lock::lifecycle;
pub use server::{Access, serve, serve_agent};
pub use store::{KeyStatus, Signer};
pub use sys::Unprotected;
