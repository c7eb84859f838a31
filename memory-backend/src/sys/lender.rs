//! Lends the pages of a mapping as slices, each to one borrower at a time.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU64, Ordering};

use super::mapping::Mapping;

/// To a [`Mapping`] what a `RefCell` is to a value, page by page. Its owner decides who gets which
/// pages; this only makes sure of it.
///
/// A wipe through the mapping does write zeros under a borrower, which must then discard its work.
pub(crate) struct Lender {
    mapping: Mapping,
    /// A bit for each page.
    lent: Box<[AtomicU64]>,
}

impl Lender {
    pub(crate) fn new(mapping: Mapping) -> Self {
        let lent = mapping.all().step_by(64).map(|_| 0.into()).collect();
        Self { mapping, lent }
    }

    /// # Panics
    /// If any of `pages` is lent already.
    pub(crate) fn lend(&self, pages: Range<usize>) -> Lent<'_> {
        for page in pages.clone() {
            let bit = 1 << (page % 64);
            let before = self.lent[page / 64].fetch_or(bit, Ordering::Acquire);
            assert!(before & bit == 0, "a frame has two holders");
        }
        Lent {
            lender: self,
            pages,
        }
    }
}

impl Deref for Lender {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}

/// The bytes of pages that nobody else has borrowed.
pub(crate) struct Lent<'lender> {
    lender: &'lender Lender,
    pages: Range<usize>,
}

impl Lent<'_> {
    /// Leaves it with no pages.
    pub(crate) fn give_back(&mut self) {
        for page in std::mem::take(&mut self.pages) {
            self.lender.lent[page / 64].fetch_and(!(1 << (page % 64)), Ordering::Release);
        }
    }
}

impl Deref for Lent<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these pages are lent to `self` alone, which is borrowed while the slice lives.
        unsafe { self.lender.mapping.view(self.pages.clone()) }
    }
}

impl DerefMut for Lent<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and mutably.
        unsafe { self.lender.mapping.borrow(self.pages.clone()) }
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.give_back();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "a frame has two holders"]
    fn a_page_is_lent_again_only_once_it_is_back() {
        let lender = Lender::new(Mapping::anonymous(3).unwrap());
        lender.lend(0..3)[0] = 7;
        let (first, _last) = (lender.lend(0..2), lender.lend(2..3));
        assert_eq!(first[0], 7);
        lender.lend(1..2);
    }
}
