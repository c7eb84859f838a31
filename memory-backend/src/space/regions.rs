//! The ranges that are paged. Pages are numbered from address zero.

use std::ops::Range;

use rangemap::RangeMap;

/// What the program has said of a range.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Traits {
    pub(super) wipe_on_fork: bool,
    pub(super) dont_fork: bool,
    pub(super) grows_down: bool,
    /// The loader may unmap it without warning.
    pub(super) is_plugin: bool,
    /// It was mapped with no access, so `RLIMIT_DATA` did not count it.
    pub(super) is_reservation: bool,
    /// By `mseal`. The kernel is not told, for it would then keep the pager from taking pages out.
    pub(super) is_immutable: bool,
}

pub(super) type Part = (Range<usize>, Traits);

#[derive(Default)]
pub(super) struct Regions {
    map: RangeMap<usize, Traits>,
    /// The pages of all ranges.
    pub(super) pages: usize,
    /// Those of the reservations.
    pub(super) reserved: usize,
}

impl Regions {
    pub(super) fn get(&self, page: usize) -> Option<Traits> {
        self.map.get(&page).copied()
    }

    pub(super) fn overlaps(&self, pages: &Range<usize>) -> bool {
        !pages.is_empty() && self.map.overlaps(pages)
    }

    /// What is paged of `pages`, in rising order.
    pub(super) fn parts(&self, pages: &Range<usize>) -> impl Iterator<Item = Part> + use<'_> {
        let Range { start, end } = *pages;
        let parts = self.map.overlapping(start..end);
        let parts =
            parts.map(move |(part, traits)| (part.start.max(start)..part.end.min(end), *traits));
        parts.filter(|(part, _)| !part.is_empty())
    }

    /// The rest of `pages`.
    pub(super) fn gaps(&self, pages: &Range<usize>) -> Vec<Range<usize>> {
        self.map.gaps(pages).collect()
    }

    pub(super) fn first_immutable(&self, pages: &Range<usize>) -> Option<usize> {
        let first = self.parts(pages).find(|(_, traits)| traits.is_immutable);
        first.map(|(part, _)| part.start)
    }

    pub(super) fn insert(&mut self, pages: Range<usize>, traits: Traits) {
        if !pages.is_empty() {
            self.remove(pages.clone());
            let count = pages.len();
            self.pages += count;
            self.reserved += if traits.is_reservation { count } else { 0 };
            self.map.insert(pages, traits);
        }
    }

    pub(super) fn remove(&mut self, pages: Range<usize>) {
        for (part, traits) in Vec::from_iter(self.parts(&pages)) {
            self.pages -= part.len();
            self.reserved -= if traits.is_reservation { part.len() } else { 0 };
            self.map.remove(part);
        }
    }
}
