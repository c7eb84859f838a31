//! A PKCS#11 2.40 module whose one token is a `cryptvmm signer`. It holds no secret and needs no PIN.
//!
//! The module departs from PKCS#11 2.40 in three ways. A retired key is found only by its `CKA_ID`. It
//! always uses the system's locks. And under OpenSSL's engine a search by class alone leaves out
//! Ed25519 keys, since libp11 0.4.12 would otherwise find no key at all.

#[forbid(unsafe_code)]
mod client;
mod exports;
#[forbid(unsafe_code)]
mod mechanisms;
#[forbid(unsafe_code)]
mod objects;
mod sys;
#[allow(dead_code, reason = "only a part is needed here")]
#[path = "../../../control/src/text.rs"]
mod text;
#[forbid(unsafe_code)]
mod token;
#[forbid(unsafe_code)]
#[allow(dead_code, reason = "the signer uses the other half")]
#[path = "../../src/wire/mod.rs"]
mod wire;

/// The error is a `CKR_` number.
type Outcome<T = ()> = Result<T, cryptoki_sys::CK_RV>;
