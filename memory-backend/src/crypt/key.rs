//! A key, and the only two calls of AES-256-GCM.
//!
//! ring wipes nothing, so a key lives only on stack that is about to be scrubbed. It cannot be
//! copied or printed, and nothing outside `crypt` can see its bytes.

use std::io;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

use super::nonce::Nonce;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::{Scrubbed, scrubbed};
use crate::{Fatal, Secret};

pub(crate) const KEY_BYTES: usize = 32;
pub(crate) const TAG_BYTES: usize = 16;
pub(crate) const SEAL_BYTES: usize = 8 + TAG_BYTES;

/// A random key for one lock or one snapshot. Keep it somewhere safe, such as wrapped to a public
/// key, before the memory destroys it.
#[derive(Debug)]
pub struct LockKey(Secret);

impl LockKey {
    /// A new key.
    pub fn generate() -> io::Result<Self> {
        let mut key = Secret::new(KEY_BYTES)?;
        scrubbed(|stack| Key::random(stack).map(|new| key.copy_from_slice(new.expose())))
            .map_err(io::Error::other)?;
        Ok(Self(key))
    }

    /// One of many keys under `master`, by HKDF-SHA256. Each needs its own random `salt`.
    pub(crate) fn derived(_: Scrubbed<'_>, master: &[u8], salt: &[u8]) -> io::Result<Self> {
        let mut key = Secret::new(KEY_BYTES)?;
        let extracted = ring::hkdf::Salt::new(ring::hkdf::HKDF_SHA256, salt).extract(master);
        let expanded = extracted.expand(&[b"cryptvmm lock key"], &AES_256_GCM);
        let filled = expanded.and_then(|output| output.fill(&mut key));
        filled
            .map(|()| Self(key))
            .map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    /// As a drop does, but it frees nothing.
    pub(crate) fn wipe(&mut self) {
        self.0.wipe(0..KEY_BYTES);
    }

    /// Its 32 bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

/// 256 secret bits, on stack that will be scrubbed.
pub struct Key<'stack> {
    bytes: [u8; KEY_BYTES],
    stack: Scrubbed<'stack>,
}

impl<'stack> Key<'stack> {
    pub(super) fn zeros(stack: Scrubbed<'stack>) -> Self {
        let bytes = [0; KEY_BYTES];
        Self { bytes, stack }
    }

    /// A new key.
    pub fn random(stack: Scrubbed<'stack>) -> Result<Self, Fatal> {
        random().map(|bytes| Self { bytes, stack })
    }

    /// The key that is stored at `offset`.
    pub(super) fn read(stack: Scrubbed<'stack>, from: &Mapping, offset: usize) -> Self {
        let mut key = Self::zeros(stack);
        from.read(offset, &mut key.bytes);
        key
    }

    pub(super) fn expose(&self) -> &[u8; KEY_BYTES] {
        &self.bytes
    }

    pub(super) fn expose_mut(&mut self) -> &mut [u8; KEY_BYTES] {
        &mut self.bytes
    }

    pub(crate) fn expand(&self) -> Result<ExpandedKey<'stack>, Fatal> {
        ExpandedKey::new(self.stack, &self.bytes)
    }
}

/// A key with its round keys.
pub struct ExpandedKey<'stack> {
    key: LessSafeKey,
    pub(super) stack: Scrubbed<'stack>,
}

impl<'stack> ExpandedKey<'stack> {
    pub(super) fn new(stack: Scrubbed<'stack>, key: &[u8]) -> Result<Self, Fatal> {
        let key = UnboundKey::new(&AES_256_GCM, key).map_err(|_| Fatal::Crypto("expand a key"))?;
        let key = LessSafeKey::new(key);
        Ok(Self { key, stack })
    }

    /// Turns `bytes` into ciphertext.
    pub fn seal(&self, nonce: Nonce, aad: &[u8], bytes: &mut [u8]) -> Result<Seal, Fatal> {
        let nonce = nonce.number();
        let sealed = self
            .key
            .seal_in_place_separate_tag(widen(nonce), Aad::from(aad), bytes);
        let tag = sealed.ok().and_then(|tag| tag.as_ref().try_into().ok());
        let tag = tag.ok_or(Fatal::Crypto("seal"))?;
        Ok(Seal { nonce, tag })
    }

    /// Turns `bytes` back into plaintext. Returns false, and leaves zeros, if anything is not as it
    /// was sealed.
    #[must_use]
    pub(super) fn open(&self, seal: &Seal, aad: &[u8], bytes: &mut [u8]) -> bool {
        let (nonce, aad, tag) = (widen(seal.nonce), Aad::from(aad), seal.tag.into());
        let opened = self
            .key
            .open_in_place_separate_tag(nonce, aad, tag, bytes, 0..);
        opened.is_ok()
    }
}

/// What it takes, besides the key, to open a message.
#[derive(Default)]
pub struct Seal {
    /// For a page, zero only if it has no ciphertext.
    pub(crate) nonce: u64,
    pub(crate) tag: [u8; TAG_BYTES],
}

impl Seal {
    /// Snapshots keep this form.
    pub(crate) fn to_bytes(&self) -> [u8; SEAL_BYTES] {
        let mut bytes = [0; SEAL_BYTES];
        bytes[..8].copy_from_slice(&self.nonce.to_le_bytes());
        bytes[8..].copy_from_slice(&self.tag);
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8; SEAL_BYTES]) -> Self {
        Self {
            nonce: u64::from_le_bytes(std::array::from_fn(|byte| bytes[byte])),
            tag: std::array::from_fn(|byte| bytes[8 + byte]),
        }
    }
}

fn widen(number: u64) -> ring::aead::Nonce {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    ring::aead::Nonce::assume_unique_for_key(bytes)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], Fatal> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Fatal::Crypto("get random bytes"))?;
    Ok(bytes)
}
