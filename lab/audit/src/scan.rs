//! Counts the pages of an image that hold a pattern.

use std::io::{self, Read};

use memchr::memmem::Finder;
use serde::Serialize;

use crate::PAGE_SIZE;

const CHUNK: u64 = 1 << 20;

/// The plaintext in an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Found {
    /// Pages that are at least half pattern.
    pub pages: usize,
    /// Pages that have some of a whole copy of the pattern, but less than that.
    pub fragments: usize,
}

impl Found {
    fn count(&mut self, bytes_of_pattern: usize) {
        self.pages += usize::from(bytes_of_pattern >= PAGE_SIZE / 2);
        self.fragments += usize::from((1..PAGE_SIZE / 2).contains(&bytes_of_pattern));
    }
}

/// Copies of `pattern` count at any alignment, and for both pages if they straddle two.
pub fn scan(mut image: impl Read, pattern: &[u8]) -> io::Result<Found> {
    check_pattern(pattern)?;
    let (finder, mut found) = (Finder::new(pattern), Found::default());
    // The window starts at `base` in the image. The latest copy was in `page`, which has `covered`.
    let (mut window, mut base, mut page, mut covered) = (Vec::new(), 0, 0, 0);
    while image.by_ref().take(CHUNK).read_to_end(&mut window)? > 0 {
        let mut done = window.len().saturating_sub(pattern.len() - 1);
        for start in finder.find_iter(&window) {
            let (mut at, end) = (base + start, base + start + pattern.len());
            while at < end {
                if at / PAGE_SIZE != page {
                    found.count(std::mem::take(&mut covered));
                    page = at / PAGE_SIZE;
                }
                let next = end.min((page + 1) * PAGE_SIZE);
                covered += next - at;
                at = next;
            }
            done = done.max(end - base);
        }
        window.drain(..done);
        base += done;
    }
    found.count(covered);
    Ok(found)
}

pub(crate) fn check_pattern(pattern: &[u8]) -> io::Result<()> {
    let refusal = || io::Error::new(io::ErrorKind::InvalidInput, "a pattern has 1 to 4096 bytes");
    let fits = (1..=PAGE_SIZE).contains(&pattern.len());
    fits.then_some(()).ok_or_else(refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_page_is_a_hit_and_less_is_a_fragment() {
        let found = |copies: usize| scan(&b"abcd".repeat(copies)[..], b"abcd").unwrap();
        let counts = [0, 1, 511, 512, 1025].map(|n| (found(n).pages, found(n).fragments));
        assert_eq!(counts, [(0, 0), (0, 1), (0, 1), (1, 0), (1, 1)]);
    }

    #[test]
    fn runs_at_any_alignment_are_counted_as_a_byte_by_byte_model_counts_them() {
        let mut rng = fastrand::Rng::with_seed(30);
        for _ in 0..20 {
            let len = *rng.choice(&[1, 3, 16, 700, 4096]).unwrap();
            let pattern: Vec<u8> = (0..len).map(|_| rng.u8(1..)).collect();
            let mut image = Vec::new();
            while image.len() < 3 << 20 {
                image.resize(image.len() + rng.usize(..9000), 0);
                image.extend(pattern.repeat(rng.usize(..=9000 / len)));
            }
            let covered = |page: &[u8]| page.iter().filter(|&&byte| byte != 0).count();
            let covered: Vec<_> = image.chunks(PAGE_SIZE).map(covered).collect();
            let expected = Found {
                pages: covered.iter().filter(|&&bytes| bytes >= 2048).count(),
                fragments: covered.iter().filter(|&&n| n > 0 && n < 2048).count(),
            };
            assert_eq!(scan(&image[..], &pattern).unwrap(), expected);
        }
    }
}
