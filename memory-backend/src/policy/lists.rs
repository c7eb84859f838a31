//! Chooses which pages leave Clear.
//!
//! ```text
//!   fault --> guarded (FIFO) --+--> hot (LRU) --overflow--> cold (FIFO) --> evicted
//!                              +--------------------------^   |
//!   read-ahead ----------------+        hot <--used again-----+
//! ```
//!
//! As in LIRS, a page that comes back turns hot only if it was away for less time than the
//! stalest hot page has gone unused; here, less than half, since uses are only sampled. A scan
//! therefore passes through the cold list alone, and a loop larger than Clear keeps most of its
//! pages. Hits are known only through [`Lists::touched`]; without it, the order falls back to that
//! of the faults.
//!
//! The baselines use only the guarded and the cold list.

use crate::policy::budget::Budget;

/// A way of choosing. All but the default are baselines, and never prefetch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Resists loops and scans, and prefetches runs and learnt successors.
    #[default]
    Adaptive,
    /// The page that came in first goes first.
    Fifo,
    /// The same, but a page that was seen in use goes round again.
    SecondChance,
    /// The page that was seen in use longest ago goes first.
    Lru,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Guarded = 0,
    Cold = 1,
    Hot = 2,
}
const LISTS: [List; 3] = [List::Guarded, List::Cold, List::Hot];

/// The low bits of a page's flags are its list plus one, or zero outside Clear.
const LIST_BITS: u8 = 0b0011;
/// The use that brought the page in has not been reported yet.
const FRESH: u8 = 0b0100;
/// The page turns hot when its guard ends.
const REUSED: u8 = 0b1000;
/// The page came in on a guess, and no use has been reported yet.
const GUESSED: u8 = 0b1_0000;
/// The high bits count the sweeps since the last known use.
const ONE_SWEEP: u8 = 0b10_0000;

/// A page is idle once it has gone unused between this many sweeps.
pub(crate) const IDLE_SWEEPS: u8 = 4;

pub(crate) struct Lists {
    /// The neighbours of each page in its circular list, then those of the three heads.
    links: Vec<[u32; 2]>,
    /// The clock at each page's last known use; zero for never.
    last_use: Vec<u32>,
    flags: Vec<u8>,
    lens: [usize; 3],
    /// Counts admissions. When it wraps, a very old page looks young once.
    clock: u32,
    pub(crate) budget: Budget,
    policy: Policy,
}

impl Lists {
    pub(crate) fn new(policy: Policy, pages: usize, budget: Budget) -> Self {
        let mut links = vec![[0; 2]; pages + LISTS.len()];
        for (head, link) in links.iter_mut().enumerate().skip(pages) {
            *link = [narrow(head); 2];
        }
        Self {
            links,
            last_use: vec![0; pages],
            flags: vec![0; pages],
            lens: [0; 3],
            clock: 0,
            budget,
            policy,
        }
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        size_of_val(&*self.links) + size_of_val(&*self.last_use) + self.flags.len()
    }

    pub(crate) fn policy(&self) -> Policy {
        self.policy
    }

    /// `page` enters Clear because a thread waits for it.
    pub(crate) fn faulted(&mut self, page: usize) {
        self.admit(page);
        self.push(List::Guarded, page);
        if self.lens[List::Guarded as usize] > self.budget.guarded {
            self.settle(self.oldest(List::Guarded));
        }
    }

    /// `page` enters Clear on a guess. That is no use of it, or a wrong guess made twice would turn hot.
    pub(crate) fn prefetched(&mut self, page: usize) {
        let last_use = self.last_use[page];
        self.admit(page);
        self.last_use[page] = last_use;
        self.flags[page] |= GUESSED;
        self.settle(page);
    }

    /// `page` was used since the last report. Returns whether that bears out a guess.
    pub(crate) fn touched(&mut self, page: usize) -> bool {
        let was_guessed = self.flags[page] & GUESSED != 0;
        self.flags[page] = (self.flags[page] % ONE_SWEEP) & !GUESSED;
        if was_guessed {
            self.last_use[page] = self.clock;
        }
        if self.flags[page] & FRESH != 0 {
            self.flags[page] &= !FRESH;
            return was_guessed;
        }
        self.last_use[page] = self.clock;
        self.flags[page] |= REUSED;
        let moves = matches!(self.policy, Policy::Adaptive | Policy::Lru);
        if moves && matches!(self.list_of(page), Some(List::Cold | List::Hot)) {
            self.settle(page);
        }
        was_guessed
    }

    /// `page`, though chosen as a victim, stays in Clear.
    pub(crate) fn spared(&mut self, page: usize) {
        self.flags[page] |= REUSED;
        self.settle(page);
    }

    /// `page` leaves Clear.
    pub(crate) fn remove(&mut self, page: usize) {
        if let Some(list) = self.list_of(page) {
            let [before, after] = self.links[page];
            self.links[before as usize][1] = after;
            self.links[after as usize][0] = before;
            self.lens[list as usize] -= 1;
            self.flags[page] &= !LIST_BITS;
        }
    }

    /// Offers victims to `claim`, the best first, and removes those it takes, up to `count`.
    pub(crate) fn evict(&mut self, mut count: usize, mut claim: impl FnMut(usize) -> bool) {
        self.demote_overflow();
        for list in [List::Cold, List::Hot] {
            let mut page = self.oldest(list);
            while count > 0 && page != self.head(list) {
                let next = self.links[page][1] as usize;
                if self.policy == Policy::SecondChance && self.flags[page] & REUSED != 0 {
                    self.flags[page] &= !REUSED;
                    // At the young end already, it is looked at again at once.
                    if next == self.head(list) {
                        continue;
                    }
                    self.push(list, page);
                } else if claim(page) {
                    self.remove(page);
                    count -= 1;
                }
                page = next;
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    pub(crate) fn contains(&self, page: usize) -> bool {
        self.list_of(page).is_some()
    }

    /// The pages in Clear, in rising order.
    pub(crate) fn pages(&self) -> Vec<usize> {
        let mut pages = Vec::with_capacity(self.len());
        for list in LISTS {
            let next = |&page: &usize| Some(self.links[page][1] as usize);
            let members = std::iter::successors(Some(self.oldest(list)), next);
            pages.extend(members.take(self.lens[list as usize]));
        }
        pages.sort_unstable();
        pages
    }

    /// Ages every page in Clear, and returns the idle ones in rising order.
    pub(crate) fn sweep(&mut self) -> Vec<usize> {
        let mut pages = self.pages();
        pages.retain(|&page| {
            let is_idle = self.flags[page] / ONE_SWEEP >= IDLE_SWEEPS;
            self.flags[page] += if is_idle { 0 } else { ONE_SWEEP };
            is_idle
        });
        pages
    }

    fn admit(&mut self, page: usize) {
        self.remove(page);
        self.clock = self.clock.wrapping_add(1);
        let age = |page: usize| self.clock.wrapping_sub(self.last_use[page]);
        let hot_has_room = self.lens[List::Hot as usize] < self.budget.hot().max(1);
        let reused = self.policy == Policy::Adaptive
            && self.last_use[page] != 0
            && (hot_has_room || age(page) < age(self.oldest(List::Hot)) / 2);
        self.flags[page] = FRESH | if reused { REUSED } else { 0 };
        self.last_use[page] = self.clock;
    }

    /// Puts `page` at the young end of the list that its history has earned.
    fn settle(&mut self, page: usize) {
        if self.flags[page] & REUSED == 0 || self.policy != Policy::Adaptive {
            self.push(List::Cold, page);
        } else {
            self.push(List::Hot, page);
            self.demote_overflow();
        }
    }

    /// Demotes a bounded number at a time, so that a great shrink holds up no fault.
    fn demote_overflow(&mut self) {
        let overflow = self.lens[List::Hot as usize].saturating_sub(self.budget.hot());
        for _ in 0..overflow.min(self.budget.batch) {
            self.push(List::Cold, self.oldest(List::Hot));
        }
    }

    fn push(&mut self, list: List, page: usize) {
        self.remove(page);
        let head = self.head(list);
        let youngest = std::mem::replace(&mut self.links[head][0], narrow(page));
        self.links[youngest as usize][1] = narrow(page);
        self.links[page] = [youngest, narrow(head)];
        self.lens[list as usize] += 1;
        self.flags[page] |= list as u8 + 1;
    }

    fn list_of(&self, page: usize) -> Option<List> {
        let index = (self.flags[page] & LIST_BITS).checked_sub(1)?;
        Some(LISTS[usize::from(index)])
    }

    fn head(&self, list: List) -> usize {
        self.flags.len() + list as usize
    }

    fn oldest(&self, list: List) -> usize {
        self.links[self.head(list)][1] as usize
    }
}

fn narrow(node: usize) -> u32 {
    u32::try_from(node).expect("a memory has fewer than 2^31 pages")
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, VecDeque};

    use super::*;

    const TOTAL: usize = 20_000;

    fn budget(pages: usize) -> Budget {
        Budget::new(pages, 1, TOTAL).unwrap()
    }

    /// Which accesses of `trace` fault in a Clear of 1024 pages, with hits sampled as in a VM.
    fn faults(trace: impl Iterator<Item = usize>) -> Vec<bool> {
        let budget = budget(1024);
        let mut policy = Lists::new(Policy::Adaptive, TOTAL, budget);
        let (mut clear, mut used, mut count) = (BTreeSet::new(), BTreeSet::new(), 0);
        let step = |page| {
            used.insert(page);
            if !clear.insert(page) {
                return false;
            }
            policy.faulted(page);
            if clear.len() > budget.frames - budget.low() {
                policy.evict(budget.pace, |victim| clear.remove(&victim));
            }
            count += 1;
            if count % 256 == 0 {
                let used = std::mem::take(&mut used);
                for page in used {
                    policy.touched(page);
                }
            }
            true
        };
        trace.map(step).collect()
    }

    #[test]
    fn a_loop_a_little_larger_than_clear_mostly_hits() {
        let faults = faults((0..1100).cycle().take(1100 * 30));
        let late = faults[1100 * 20..].iter().filter(|&&fault| fault).count();
        // FIFO and LRU would fault on all 11,000.
        assert!(late < 4000, "{late}");
    }

    #[test]
    fn a_scan_does_not_displace_the_working_set() {
        let faults = faults((0..15_000).flat_map(|step| [step % 700, 1000 + step]));
        let working_set = faults[10_000..].iter().step_by(2);
        assert_eq!(working_set.filter(|&&fault| fault).count(), 0);
    }

    #[test]
    fn a_new_working_set_replaces_a_stale_one() {
        let mixed = (0..5000).flat_map(|step| [step % 800, 5000 + step]);
        let faults = faults(mixed.chain((2000..2800).cycle().take(800 * 6)));
        assert!(!faults[faults.len() - 800..].contains(&true));
    }

    #[test]
    fn a_page_is_idle_only_after_whole_sweeps_with_no_use() {
        let mut policy = Lists::new(Policy::Adaptive, TOTAL, budget(128));
        (0..3).for_each(|page| policy.faulted(page));
        for _ in 0..IDLE_SWEEPS {
            assert!(policy.sweep().is_empty());
            policy.touched(1);
        }
        assert_eq!(policy.sweep(), [0, 2]);
        policy.faulted(2);
        assert_eq!(policy.sweep(), [0]);
    }

    #[test]
    fn victims_are_in_clear_and_never_among_the_latest_faults() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut policy = Lists::new(Policy::Adaptive, TOTAL, budget(128));
        let (mut clear, mut latest) = (BTreeSet::new(), VecDeque::new());
        for _ in 0..100_000 {
            let page = rng.usize(..600);
            match rng.u8(..20) {
                0..6 if clear.insert(page) => {
                    policy.faulted(page);
                    latest.push_front(page);
                    latest.truncate(64);
                }
                6..9 if clear.insert(page) => policy.prefetched(page),
                9..16 => drop(policy.touched(page)),
                16 => {
                    policy.remove(page);
                    clear.remove(&page);
                    latest.retain(|&other| other != page);
                }
                17 => policy.budget = budget(rng.usize(128..512)),
                18 => policy.evict(8, |victim| {
                    assert!(clear.contains(&victim) && !latest.contains(&victim));
                    rng.bool() && clear.remove(&victim)
                }),
                _ => {}
            }
        }
        assert!(policy.pages().iter().eq(&clear));
        policy.evict(TOTAL, |victim| clear.remove(&victim));
        assert_eq!(clear, latest.into_iter().collect());
    }
}
