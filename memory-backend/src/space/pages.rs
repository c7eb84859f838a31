//! Keeps the table and the policy in step. The policy knows a page by its index in the table.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::frames::Mapped;
use super::table::{CHUNK, Entry, Slot, Table};
use crate::Policy;
use crate::policy::budget::Budget;
use crate::policy::{Chooser, Runs};
use crate::units::MAX_RUN;

/// The pages of one fault or eviction.
pub(super) type Batch = ArrayVec<usize, MAX_RUN>;

/// Why a page is in Clear.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Fault,
    Guess,
    /// It cannot leave.
    Stuck,
}

/// A sealed copy that no page needs any more. Only this is freed, and only once.
#[must_use]
pub(super) struct Spent(Slot);

impl Spent {
    pub(super) fn slot(&self) -> Slot {
        self.0
    }
}

pub(super) struct Pages {
    pub(super) table: Table,
    policy: Chooser,
    /// The indices that `policy` has room for.
    capacity: usize,
}

impl Pages {
    pub(super) fn new(budget: Budget) -> Self {
        let capacity = 16 * CHUNK;
        Self {
            table: Table::default(),
            policy: Chooser::new(Policy::Adaptive, capacity, budget),
            capacity,
        }
    }

    pub(super) fn index(&mut self, page: usize) -> usize {
        let index = self.table.index(page);
        if index >= self.capacity {
            self.capacity = 2 * self.table.indices();
            let clear = self.policy.lists.pages();
            self.policy = Chooser::new(Policy::Adaptive, self.capacity, self.budget());
            clear
                .into_iter()
                .for_each(|index| self.policy.lists.prefetched(index));
        }
        index
    }

    fn rising(&self, indices: Vec<usize>) -> Vec<usize> {
        let mut pages = Vec::from_iter(indices.into_iter().map(|index| self.table.page(index)));
        pages.sort_unstable();
        pages
    }

    pub(super) fn budget(&self) -> Budget {
        self.policy.lists.budget
    }

    pub(super) fn set_budget(&mut self, budget: Budget) {
        self.policy.lists.budget = budget;
    }

    pub(super) fn resident(&self) -> usize {
        self.policy.lists.len()
    }

    /// How many more fit in Clear.
    pub(super) fn room(&self) -> usize {
        self.budget().frames.saturating_sub(self.resident())
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.policy.metadata_bytes() + self.table.indices() * size_of::<u32>()
    }

    /// All that are in Clear, in rising order.
    pub(super) fn clear(&self) -> Vec<usize> {
        self.rising(self.policy.lists.pages())
    }

    /// Those of `pages` that are in Clear, in rising order.
    pub(super) fn clear_in(&self, pages: Range<usize>) -> Vec<usize> {
        let entries = self.table.in_use(pages).into_iter();
        entries
            .filter_map(|(page, entry)| entry.in_clear.then_some(page))
            .collect()
    }

    /// Ages the pages in Clear, and returns those that came in long ago.
    pub(super) fn idle(&mut self) -> Vec<usize> {
        let idle = self.policy.lists.sweep();
        self.rising(idle)
    }

    pub(super) fn set_clear(&mut self, page: usize, reason: Reason) {
        self.table.set(page, Entry::clear(None));
        let index = self.index(page);
        match reason {
            Reason::Fault => self.policy.lists.faulted(index),
            Reason::Guess => self.policy.lists.prefetched(index),
            Reason::Stuck => self.policy.lists.spared(index),
        }
    }

    /// Counts a page in, and gives up the copy that it was opened from.
    pub(super) fn arrive(&mut self, mapped: Mapped, reason: Reason) -> Option<Spent> {
        let copy = self.table.get(mapped.page()).slot;
        self.set_clear(mapped.page(), reason);
        copy.map(Spent)
    }

    /// Gives a page another sealed copy. Only one that is in Clear can do with none.
    pub(super) fn replace_copy(&mut self, page: usize, slot: Option<Slot>) -> Option<Spent> {
        let entry = self.table.get(page);
        assert!(entry.in_clear || slot.is_some(), "a page would be lost");
        self.table.set(page, Entry { slot, ..entry });
        entry.slot.map(Spent)
    }

    /// Makes zero pages of a range that the program has given up.
    pub(super) fn erase(&mut self, pages: Range<usize>) -> Vec<Spent> {
        let entries = self.table.in_use(pages).into_iter();
        let erased = entries.inspect(|&(page, _)| self.set_sealed(page, None));
        Vec::from_iter(erased.filter_map(|(_, entry)| entry.slot.map(Spent)))
    }

    /// With no slot, it is a zero page.
    pub(super) fn set_sealed(&mut self, page: usize, slot: Option<Slot>) {
        let index = self.index(page);
        self.policy.lists.remove(index);
        self.table.set(page, Entry::sealed(slot));
    }

    /// What to bring in for a fault on `page`, in order.
    pub(super) fn plan(&mut self, page: usize, may_guess: impl Fn(usize) -> bool) -> Runs {
        let index = self.index(page);
        let plan = self.policy.plan(index);
        let plan = plan.renumbered(|index| self.table.page(index));
        plan.runs(page, |page| {
            may_guess(page) && !self.table.get(page).in_clear
        })
    }

    /// Up to `count` pages that should leave Clear, in rising order. Each must then be set to sealed
    /// or to stuck.
    pub(super) fn victims(&mut self, count: usize, may_leave: impl Fn(usize) -> bool) -> Batch {
        let (mut victims, table) = (Batch::new(), &self.table);
        self.policy.lists.evict(count, |index| {
            let page = table.page(index);
            may_leave(page) && victims.try_push(page).is_ok()
        });
        victims.sort_unstable();
        victims
    }
}

#[cfg(test)]
pub(super) mod tests {
    pub(in crate::space) fn spent(slot: super::Slot) -> Option<super::Spent> {
        Some(super::Spent(slot))
    }
}
