//! The types that carry the invariants, and the mistakes that they keep from compiling.
//!
//! This compiles. Each block after it is one of these functions, with one mistake.
//!
//! ```
//! # use memory_backend::hooks::types::*;
//! fn seal_a_page(cipher: &mut Cipher, page: &mut Unmapped, frame: &mut [u8]) {
//!     cipher.seal(page, frame);
//! }
//! fn seal_twice(key: &ExpandedKey, nonces: &Nonces) {
//!     key.seal(nonces.next(), &[], &mut []);
//!     key.seal(nonces.next(), &[], &mut []);
//! }
//! fn use_a_key() {
//!     scrubbed(|stack| drop(Key::random(stack)));
//! }
//! fn move_frames(pool: &Pool, gated: Gated) {
//!     pool.trim(gated);
//! }
//! fn write(pool: &Pool, gated: Gated, page: &Mapped) {
//!     pool.write(gated, page, 0, b"a secret");
//! }
//! fn pass_on(bytes: PublicBytes) -> PublicBytes {
//!     bytes
//! }
//! ```
//!
//! # No private byte lies in a public page
//!
//! A write to one:
//! ```compile_fail,E0308
//! # use memory_backend::hooks::types::*;
//! fn write(pool: &Pool, gated: Gated, page: &Public) {
//!     pool.write(gated, page, 0, b"a secret");
//! }
//! ```
//!
//! Other bytes in place of public ones:
//! ```compile_fail,E0451
//! # use memory_backend::hooks::types::*;
//! fn pass_on(bytes: PublicBytes) -> PublicBytes {
//!     PublicBytes { bytes: b"a secret", ..bytes }
//! }
//! ```
//!
//! # No write is lost
//!
//! A page that is still mapped:
//! ```compile_fail,E0308
//! # use memory_backend::hooks::types::*;
//! fn seal_a_page(cipher: &mut Cipher, page: &mut Mapped, frame: &mut [u8]) {
//!     cipher.seal(page, frame);
//! }
//! ```
//!
//! # No key meets a nonce twice
//!
//! A nonce that is made up:
//! ```compile_fail,E0451
//! # use memory_backend::hooks::types::*;
//! fn seal_twice(key: &ExpandedKey, nonces: &Nonces) {
//!     key.seal(nonces.next(), &[], &mut []);
//!     key.seal(Nonce { number: 1 }, &[], &mut []);
//! }
//! ```
//!
//! One that is used again:
//! ```compile_fail,E0382
//! # use memory_backend::hooks::types::*;
//! fn seal_twice(key: &ExpandedKey, nonces: &Nonces) {
//!     let nonce = nonces.next();
//!     key.seal(nonce, &[], &mut []);
//!     key.seal(nonce, &[], &mut []);
//! }
//! ```
//!
//! # Keys reach no log, and are left on no stack
//!
//! A key that is copied:
//! ```compile_fail,E0277
//! # use memory_backend::hooks::types::*;
//! fn use_a_key() {
//!     scrubbed(|stack| drop(Key::random(stack).map(|key| Clone::clone(&key))));
//! }
//! ```
//!
//! One that is printed:
//! ```compile_fail,E0277
//! # use memory_backend::hooks::types::*;
//! fn use_a_key() {
//!     scrubbed(|stack| drop(Key::random(stack).map(|key| format!("{key:?}"))));
//! }
//! ```
//!
//! One that outlives the scrub:
//! ```compile_fail,E0521
//! # use memory_backend::hooks::types::*;
//! fn use_a_key() {
//!     let mut kept = None;
//!     scrubbed(|stack| kept = Key::random(stack).ok());
//! }
//! ```
//!
//! # A lock or a wipe misses no frame
//!
//! Frames that move outside the gate:
//! ```compile_fail,E0423
//! # use memory_backend::hooks::types::*;
//! fn move_frames(pool: &Pool) {
//!     pool.trim(Gated(std::marker::PhantomData));
//! }
//! ```
//!
//! Or on a thread that is not the one inside:
//! ```compile_fail,E0277
//! # use memory_backend::hooks::types::*;
//! fn move_frames(pool: &Pool, gated: Gated) {
//!     std::thread::scope(|scope| drop(scope.spawn(move || pool.trim(gated))));
//! }
//! ```

pub use crate::crypt::cipher::Cipher;
pub use crate::crypt::key::{ExpandedKey, Key};
pub use crate::crypt::nonce::{Nonce, Nonces};
pub use crate::crypt::pages::{Mapped, Public, Unmapped};
pub use crate::crypt::public::PublicBytes;
pub use crate::region::gate::Gated;
pub use crate::region::pool::Pool;
pub use crate::sys::scrub::scrubbed;
