//! A PKCS#11 2.40 module whose one token is a `cryptvmm signer`. It holds no secret and needs no PIN.

mod abi;
mod client;
mod exports;
mod objects;
mod token;
#[allow(dead_code, reason = "the signer uses the other half")]
#[path = "../../src/wire.rs"]
mod wire;
