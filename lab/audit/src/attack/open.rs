//! Tries keys on the ciphertext.
//!
//! The image does not say which nonce belongs to which frame. But the attacker knows the pattern,
//! and GCM is a stream cipher. So two blocks of key stream tell what the ciphertext under a key and
//! a nonce must look like, and that is looked up.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Read, Seek};

use aes::Aes256;
use aes::cipher::{Array, BlockCipherEncrypt, KeyInit};

use super::survey::{BLOCK, PROBE, fingerprint};
use super::{Image, Key};
use crate::{PAGE_SIZE, scan};

/// Up to this many nonces, every key is tried on every one. With more it is tried on a sample, and
/// then on the neighbours of those that it fits.
const EXHAUSTIVE: usize = 1 << 14;
const LONGEST_STRIDE: usize = 16;

pub(super) struct Opener<'a, F> {
    pattern: &'a [u8],
    /// Those of the pattern, at every alignment.
    fingerprints: BTreeSet<u64>,
    /// The frames that have not been opened, by their fingerprints.
    sealed: HashMap<u64, (&'a Image<F>, usize)>,
    /// The nonces whose keys have not been found, for each frame of seals.
    nonces: Vec<Vec<u64>>,
    stride: usize,
    /// Whether each fitted a page.
    tried: HashMap<Key, bool>,
    opened: usize,
    /// The secrets to look for in what opens, and whether each was there.
    pub(super) sought: Vec<(&'a [u8], bool)>,
}

impl<'a, F: Read + Seek> Opener<'a, F> {
    pub(super) fn new(ram: &'a Image<F>, disks: &'a [Image<F>], pattern: &'a [u8]) -> Self {
        let frames_of = |image: &'a Image<F>| {
            let frames = image.survey.ciphertext.iter();
            frames.map(move |&(fingerprint, frame)| (fingerprint, (image, frame)))
        };
        let round = pattern.iter().copied().cycle();
        let round: Vec<_> = round.take(pattern.len() + 2 * BLOCK - 1).collect();
        let nonces = ram.survey.nonces.clone();
        let count: usize = nonces.iter().map(Vec::len).sum();
        Self {
            pattern,
            fingerprints: round.windows(2 * BLOCK).map(fingerprint).collect(),
            sealed: disks.iter().chain([ram]).flat_map(frames_of).collect(),
            nonces,
            stride: count.div_ceil(EXHAUSTIVE).clamp(1, LONGEST_STRIDE),
            tried: HashMap::new(),
            opened: 0,
            sought: Vec::new(),
        }
    }

    pub(super) fn opened(&self) -> usize {
        self.opened
    }

    /// Returns whether any of them fits a page.
    pub(super) fn try_keys(&mut self, keys: &[Key]) -> io::Result<bool> {
        for key in keys {
            if !self.tried.contains_key(key) {
                let fits = self.try_key(&Aes256::new(key.into()))?;
                self.tried.insert(*key, fits);
            }
        }
        Ok(keys.iter().any(|key| self.tried[key]))
    }

    fn try_key(&mut self, cipher: &Aes256) -> io::Result<bool> {
        let mut fits = false;
        for table in 0..self.nonces.len() {
            let nonces = &self.nonces[table];
            let sample = nonces.iter().step_by(self.stride).chain(nonces.last());
            if self.matches(cipher, sample).is_empty() {
                continue;
            }
            let mut used = HashSet::new();
            for (nonce, fingerprint) in self.matches(cipher, nonces.iter()) {
                self.open(cipher, nonce, fingerprint)?;
                used.insert(nonce);
            }
            self.nonces[table].retain(|nonce| !used.contains(nonce));
            fits = true;
        }
        Ok(fits)
    }

    /// Those of `nonces` under which a frame has the pattern in its middle, and its fingerprint.
    fn matches<'n>(
        &self,
        cipher: &Aes256,
        nonces: impl Iterator<Item = &'n u64> + Clone,
    ) -> Vec<(u64, u64)> {
        let probe = |&nonce: &u64| [PROBE, PROBE + BLOCK].map(|at| (nonce, at));
        let streams = key_stream(cipher, nonces.clone().flat_map(probe));
        let mut found = Vec::new();
        for (&nonce, stream) in nonces.zip(streams.chunks(2 * BLOCK)) {
            let stream = fingerprint(stream);
            let mut wanted = self.fingerprints.iter().map(|plain| plain ^ stream);
            let there = wanted.find(|fingerprint| self.sealed.contains_key(fingerprint));
            found.extend(there.map(|fingerprint| (nonce, fingerprint)));
        }
        found
    }

    fn open(&mut self, cipher: &Aes256, nonce: u64, fingerprint: u64) -> io::Result<()> {
        if let Some((image, frame)) = self.sealed.remove(&fingerprint) {
            let mut page = image.read(frame)?;
            let stream = key_stream(cipher, (0..PAGE_SIZE).step_by(BLOCK).map(|at| (nonce, at)));
            (page.iter_mut().zip(stream)).for_each(|(byte, mask)| *byte ^= mask);
            for (secret, is_found) in &mut self.sought {
                *is_found |= memchr::memmem::find(&page, secret).is_some();
            }
            self.opened += scan(&page[..], self.pattern)?.pages;
        }
        Ok(())
    }
}

/// A block for each nonce and offset in a page (SP 800-38D, 7.1).
fn key_stream(cipher: &Aes256, places: impl Iterator<Item = (u64, usize)>) -> Vec<u8> {
    let counter = |(nonce, offset): (u64, usize)| {
        let mut block = [0; BLOCK];
        block[..8].copy_from_slice(&nonce.to_le_bytes());
        block[8..].copy_from_slice(&(2 + (offset / BLOCK) as u64).to_be_bytes());
        Array::from(block)
    };
    let mut blocks: Vec<aes::Block> = places.map(counter).collect();
    cipher.encrypt_blocks(&mut blocks);
    Array::slice_as_flattened(&blocks).to_vec()
}
