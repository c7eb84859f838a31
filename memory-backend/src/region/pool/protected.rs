//! Which pages are mapped with write protection: the public ones.

use std::ops::Range;

/// A bit for each page.
pub(super) struct Protected {
    words: Box<[u64]>,
    pages: usize,
    count: usize,
}

impl Protected {
    pub(super) fn none_of(pages: usize) -> Self {
        Self {
            words: vec![0; pages.div_ceil(64)].into(),
            pages,
            count: 0,
        }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn contains(&self, page: usize) -> bool {
        self.words[page / 64] >> (page % 64) & 1 == 1
    }

    pub(super) fn set(&mut self, page: usize, is_protected: bool) {
        if self.contains(page) != is_protected {
            self.words[page / 64] ^= 1 << (page % 64);
            self.count = self.count + usize::from(is_protected) - usize::from(!is_protected);
        }
    }

    /// The pages from `first` up to the next protected one.
    pub(super) fn gap_from(&self, first: usize) -> Range<usize> {
        first..self.next_from(first).unwrap_or(self.pages)
    }

    /// In rising order.
    pub(super) fn all(&self) -> Vec<usize> {
        let after = |page: &usize| self.next_from(page + 1);
        std::iter::successors(self.next_from(0), after).collect()
    }

    fn next_from(&self, first: usize) -> Option<usize> {
        let words = self.words.get(first / 64..).filter(|_| self.count > 0)?;
        let masks = [u64::MAX << (first % 64)].into_iter();
        let masked = words.iter().zip(masks.chain(std::iter::repeat(u64::MAX)));
        let mut masked = masked.map(|(word, mask)| word & mask).enumerate();
        let (index, word) = masked.find(|(_, word)| *word != 0)?;
        Some((first / 64 + index) * 64 + word.trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_set() {
        let mut rng = fastrand::Rng::with_seed(4);
        for pages in [1, 64, 65, 256, 300] {
            let (mut bits, mut set) = (Protected::none_of(pages), BTreeSet::new());
            for _ in 0..2000 {
                let (page, is_protected) = (rng.usize(..pages), rng.u8(..30) == 0);
                bits.set(page, is_protected);
                match is_protected {
                    true => set.insert(page),
                    false => set.remove(&page),
                };
                let first = rng.usize(..pages);
                let end = set.range(first..).next().copied().unwrap_or(pages);
                assert_eq!(bits.gap_from(first), first..end);
                assert!(bits.all().iter().eq(&set) && bits.count() == set.len());
            }
        }
    }
}
