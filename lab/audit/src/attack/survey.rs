//! One pass over an image, which notes what each frame could be.

use std::io::{self, BufReader, ErrorKind, Read};

use super::{Key, Page, tables};
use crate::PAGE_SIZE;

/// The size of a salt and of a tag, and half that of a key.
pub(super) const BLOCK: usize = 16;
/// The two blocks around the middle of a page, which a long run of the pattern covers.
pub(super) const PROBE: usize = PAGE_SIZE / 2 - BLOCK;
/// A nonce, and then a tag.
const SEAL_WORDS: usize = 3;
/// No memory has sealed this many pages.
const NONCE_LIMIT: u64 = 1 << 44;

/// The sum of two words that lie a block apart. For a pattern of 16 bytes it is zero at any
/// alignment.
pub(super) fn fingerprint(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|at| bytes[at] ^ bytes[BLOCK + at]))
}

/// What a frame's blocks look like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Look {
    Zeros,
    /// Ciphertext, a part of a prekey, or a table of salts or keys that is full.
    Random,
    /// Some random and the rest zeros: a table of salts or keys.
    Sparse,
    Other,
}

#[derive(Default)]
pub(super) struct Survey {
    looks: Vec<Look>,
    /// Each random frame, after its [`fingerprint`].
    pub(super) ciphertext: Vec<(u64, usize)>,
    /// The nonces in each frame of seals, in their order.
    pub(super) nonces: Vec<Vec<u64>>,
    pub(super) entries: Vec<tables::Entry>,
    /// Keys that lie before their round keys, as on the stack of a thread that is using them.
    pub(super) expanded_keys: Vec<Key>,
}

impl Survey {
    pub(super) fn of(image: impl Read) -> io::Result<Self> {
        let (mut survey, mut page) = (Self::default(), [0; PAGE_SIZE]);
        let mut image = BufReader::with_capacity(1 << 20, image);
        loop {
            match image.read_exact(&mut page) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(survey),
                read => read.map(|()| survey.add(&page))?,
            }
        }
    }

    pub(super) fn look(&self, frame: usize) -> Look {
        self.looks.get(frame).copied().unwrap_or(Look::Other)
    }

    pub(super) fn frames_that_look(&self, wanted: Look) -> impl Iterator<Item = usize> {
        (0..self.looks.len()).filter(move |&frame| self.looks[frame] == wanted)
    }

    fn add(&mut self, page: &Page) {
        let (frame, look) = (self.looks.len(), look_of(page));
        self.looks.push(look);
        if look == Look::Zeros {
            return;
        }
        let words: [u64; PAGE_SIZE / 8] = words_of(page, u64::from_le_bytes);
        if look == Look::Random {
            let fingerprint = fingerprint(&page[PROBE..]);
            self.ciphertext.push((fingerprint, frame));
        }
        self.entries.extend(tables::entries(frame, &words));
        (self.nonces).extend((0..SEAL_WORDS).find_map(|first| nonces(&words[first..])));
        self.expanded_keys.extend(expanded_keys(page));
    }
}

fn words_of<W, const BYTES: usize, const N: usize>(
    page: &Page,
    read: impl Fn([u8; BYTES]) -> W,
) -> [W; N] {
    let (chunks, _) = page.as_chunks();
    std::array::from_fn(|at| read(chunks[at]))
}

fn look_of(page: &Page) -> Look {
    if *page == [0; PAGE_SIZE] {
        return Look::Zeros;
    }
    let mut look = Look::Random;
    for block in page.as_chunks::<BLOCK>().0 {
        if *block == [0; BLOCK] {
            look = Look::Sparse;
        } else if !is_random(block) {
            return Look::Other;
        }
    }
    let is_one_block_repeated = page[BLOCK..] == page[..PAGE_SIZE - BLOCK];
    if is_one_block_repeated {
        Look::Other
    } else {
        look
    }
}

/// Fewer than one random block in a billion has so few different bytes.
fn is_random(block: &[u8]) -> bool {
    let mut seen = [0u64; 4];
    for byte in block {
        seen[usize::from(byte / 64)] |= 1 << (byte % 64);
    }
    seen.iter().map(|bits| bits.count_ones()).sum::<u32>() > 8
}

/// The nonces, if `words` are seals of which some are in use.
fn nonces(words: &[u64]) -> Option<Vec<u64>> {
    let is_seal = |seal: &[u64]| match *seal {
        [0, 0, 0] => true,
        [nonce, low, high] => {
            let tag = u128::from(high) << 64 | u128::from(low);
            (1..NONCE_LIMIT).contains(&nonce) && is_random(&tag.to_le_bytes())
        }
        // The rest of it is in another frame.
        _ => seal[0] < NONCE_LIMIT,
    };
    let seals = words.chunks(SEAL_WORDS);
    // One may be half written.
    let is_table = seals.clone().filter(|seal| !is_seal(seal)).nth(1).is_none();
    let in_use = seals.filter(|seal| seal[0] != 0 && is_seal(seal));
    let nonces = is_table.then(|| Vec::from_iter(in_use.map(|seal| seal[0])));
    nonces.filter(|nonces| !nonces.is_empty())
}

/// In AES-256's schedule, most words are the sum of the one before and the one eight before
/// (FIPS 197, 5.2).
fn expanded_keys(page: &Page) -> Vec<Key> {
    let words: [u32; PAGE_SIZE / 4] = words_of(page, u32::from_le_bytes);
    let follows = |w: &[u32], at: usize| w[at] == w[at - 1] ^ w[at - 8];
    let is_schedule =
        |w: &[u32]| follows(w, 9) && w[0] != 0 && [10, 11, 13].iter().all(|&at| follows(w, at));
    let starts = words
        .windows(14)
        .enumerate()
        .filter(|(_, w)| is_schedule(w));
    let keys = starts.filter_map(|(at, _)| page[at * 4..].first_chunk().copied());
    keys.filter(|key: &Key| key.chunks(BLOCK).all(is_random))
        .collect()
}
