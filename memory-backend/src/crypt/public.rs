//! Which bytes are public, and so may lie in plaintext outside Clear.
//!
//! A page can become public only with a [`PublicBytes`], and there are two ways to get one. The
//! memory's owner vouches for bytes that it has read from a public file, or a [`Catalogue`] recognises a
//! page that is leaving Clear.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::PAGE_SIZE;
use crate::sys::scrub::Scrubbed;
use crate::units::is_zero;

/// A page's likeness has this many samples, of four bits each.
const SAMPLES: usize = 16;
/// Patching changes about two of them, and unrelated bytes leave about one as it was.
const FEWEST_ALIKE: usize = 6;
/// With so many pages that are no longer code, another kernel has taken over the memory.
const MOST_UNLIKE: usize = 8;
const UNLIKE: u64 = 0;

/// Where the bytes of a public page come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A file, byte for byte.
    File,
    /// A kernel, perhaps relocated or patched. A lock seals these pages.
    Kernel,
}

/// One page of bytes that are no secret.
#[derive(Clone, Copy)]
pub struct PublicBytes<'page> {
    bytes: &'page [u8],
    origin: Origin,
}

impl<'page> PublicBytes<'page> {
    /// On the word of the memory's owner.
    pub(crate) fn vouched(bytes: &'page [u8], origin: Origin) -> Self {
        Self { bytes, origin }
    }

    pub(crate) fn bytes(self) -> &'page [u8] {
        self.bytes
    }

    pub(crate) fn origin(self) -> Origin {
        self.origin
    }
}

/// The pages that hold Linux's code, which stay public as the kernel patches them.
///
/// A guest that starts another kernel reuses them for anything. Until the VMM has seen that, each must
/// keep a likeness to what was loaded, and all lose their standing once a few have not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelCode {
    first: usize,
    likenesses: Vec<u64>,
}

impl KernelCode {
    /// For `code` that is loaded at `offset` in the memory. Only its whole pages count.
    pub fn new(offset: usize, code: &[u8]) -> Self {
        let first = offset.div_ceil(PAGE_SIZE);
        let whole = code.get(first * PAGE_SIZE - offset..).unwrap_or_default();
        let likenesses = whole.chunks_exact(PAGE_SIZE).map(likeness).collect();
        Self { first, likenesses }
    }

    fn accepts(&mut self, number: usize, bytes: &[u8]) -> bool {
        let index = number.wrapping_sub(self.first);
        let Some(known) = self.likenesses.get_mut(index).filter(|it| **it != UNLIKE) else {
            return false;
        };
        let difference = *known ^ likeness(bytes);
        let is_alike = |sample: &usize| difference >> (4 * sample) & 0xF == 0;
        if !is_zero(bytes) && (0..SAMPLES).filter(is_alike).count() >= FEWEST_ALIKE {
            return true;
        }
        *known = UNLIKE;
        if self.likenesses.iter().filter(|&&it| it == UNLIKE).count() >= MOST_UNLIKE {
            self.likenesses.clear();
        }
        false
    }
}

fn likeness(page: &[u8]) -> u64 {
    let sample = |part: &[u8]| {
        // At an odd place, since padding and the starts of functions are aligned.
        let pair = u16::from_le_bytes([part[101], part[102]]);
        u64::from(pair.wrapping_mul(0x9E37) >> 12)
    };
    let samples = page.chunks_exact(PAGE_SIZE / SAMPLES).map(sample);
    samples.fold(0, |all, sample| all << 4 | sample).max(1)
}

/// The pages of public files that a guest may copy anywhere, as it does those of its initrd.
///
/// It keeps the BLAKE3 hash of each and not the bytes, which would double what the files cost in RAM.
#[derive(Default)]
pub struct PublicFiles {
    /// By a quick sum of the page, which spares nearly every other page the hash.
    digests: HashMap<u64, Vec<[u8; 32]>>,
}

impl PublicFiles {
    /// Adds a page of a file. The last may be short, and then stands for itself with zeros after it.
    pub fn add(&mut self, bytes: &[u8]) {
        let mut page = [0; PAGE_SIZE];
        page[..bytes.len()].copy_from_slice(bytes);
        if is_zero(&page) {
            return;
        }
        let (alike, digest) = (self.digests.entry(hint(&page)).or_default(), hash(&page));
        if let Err(place) = alike.binary_search(&digest) {
            alike.insert(place, digest);
        }
    }

    fn has(&self, page: &[u8]) -> bool {
        let has_it = |alike: &Vec<_>| alike.binary_search(&hash(page)).is_ok();
        !self.digests.is_empty() && self.digests.get(&hint(page)).is_some_and(has_it)
    }
}

/// It takes in every word, since many pages are almost all zeros.
fn hint(page: &[u8]) -> u64 {
    let words = page.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
    words.fold(0, u64::wrapping_add)
}

/// On a CPU with no instructions for it, SHA-256 would take a sixth of a boot.
fn hash(page: &[u8]) -> [u8; 32] {
    blake3::hash(page).into()
}

/// What a page that leaves Clear may turn out to be.
#[derive(Default)]
pub(crate) struct Catalogue {
    pub(crate) code: KernelCode,
    pub(crate) files: PublicFiles,
}

impl Catalogue {
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_code() && self.files.digests.is_empty()
    }

    pub(crate) fn has_code(&self) -> bool {
        !self.code.likenesses.is_empty()
    }

    /// Until it has been recognised, `page` is a secret, and so are its hashes.
    pub(crate) fn recognise(
        &mut self,
        _: Scrubbed<'_>,
        number: usize,
        page: &[u8],
    ) -> Option<Recognised> {
        if self.code.accepts(number, page) {
            return Some(Recognised(Origin::Kernel));
        }
        self.files.has(page).then_some(Recognised(Origin::File))
    }
}

/// Proof that a [`Catalogue`] knows a page.
pub(crate) struct Recognised(Origin);

impl Recognised {
    /// `copy` is of the frame that was recognised, which nobody could reach meanwhile.
    pub(crate) fn of(self, copy: &[u8]) -> PublicBytes<'_> {
        PublicBytes::vouched(copy, self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::scrub::scrubbed;

    fn noise(rng: &mut fastrand::Rng, pages: usize) -> Vec<u8> {
        (0..pages * PAGE_SIZE).map(|_| rng.u8(..)).collect()
    }

    fn origin(catalogue: &mut Catalogue, number: usize, page: &[u8]) -> Option<Origin> {
        scrubbed(|stack| Some(catalogue.recognise(stack, number, page)?.0))
    }

    #[test]
    fn a_page_of_a_file_is_known_anywhere_and_never_with_one_bit_changed() {
        let (mut rng, mut catalogue) = (fastrand::Rng::with_seed(1), Catalogue::default());
        let mut file = noise(&mut rng, 3);
        file.truncate(2 * PAGE_SIZE + 100);
        file.chunks(PAGE_SIZE)
            .for_each(|it| catalogue.files.add(it));
        file.resize(3 * PAGE_SIZE, 0);
        for page in file.chunks_mut(PAGE_SIZE) {
            let anywhere = rng.usize(..);
            assert_eq!(origin(&mut catalogue, anywhere, page), Some(Origin::File));
            for at in 0..PAGE_SIZE {
                let bit = 1 << rng.u8(..8);
                page[at] ^= bit;
                assert_eq!(origin(&mut catalogue, anywhere, page), None);
                page[at] ^= bit;
            }
            // The hint stays as it is, so the hash must decide.
            page[..16].rotate_left(8);
            assert_eq!(origin(&mut catalogue, anywhere, page), None);
        }
    }

    #[test]
    fn a_page_that_is_almost_all_zeros_is_not_hashed_for_another_such() {
        let sparse = |at: usize| hint(&Vec::from_iter((0..PAGE_SIZE).map(|it| u8::from(it == at))));
        assert!((0..PAGE_SIZE).all(|at| sparse(at) != hint(&[0; PAGE_SIZE])));
    }

    #[test]
    fn code_is_known_in_its_whole_pages_as_it_is_patched_and_until_it_is_reused() {
        let (mut rng, mut catalogue) = (fastrand::Rng::with_seed(2), Catalogue::default());
        let mut memory = noise(&mut rng, 102);
        catalogue.code = KernelCode::new(1, &memory[1..memory.len() - 1]);
        (0..memory.len() / 10).for_each(|_| memory[rng.usize(..102 * PAGE_SIZE)] = 0x90);
        let known = |catalogue: &mut Catalogue| {
            let pages = memory.chunks(PAGE_SIZE).enumerate();
            let known = pages.filter(|(number, page)| origin(catalogue, *number, page).is_some());
            Vec::from_iter(known.map(|(number, _)| number))
        };
        assert_eq!(known(&mut catalogue), Vec::from_iter(1..101));

        for number in 1..MOST_UNLIKE {
            assert_eq!(origin(&mut catalogue, number, &noise(&mut rng, 1)), None);
        }
        assert_eq!(known(&mut catalogue), Vec::from_iter(MOST_UNLIKE..101));
        assert_eq!(origin(&mut catalogue, 50, &[0; PAGE_SIZE]), None);
        assert!(known(&mut catalogue).is_empty() && !catalogue.has_code());
    }
}
