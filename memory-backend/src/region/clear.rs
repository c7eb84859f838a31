//! Clear: the pages that are mapped. It keeps the policy's lists in step with the pool's frames.
//!
//! A page enters or leaves the lists only while it is locked. The policy's lock is never held across
//! a system call or the cipher.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::gate::Gated;
use super::pool::{Frames, Pool, Vacancy};
use crate::crypt::pages::{Batch, Mapped, Page, PageTable};
use crate::policy::budget::{BOUNCE_FRAMES, Budget};
use crate::policy::{Chooser, Plan};
use crate::sys::sync::Mutex;
use crate::units::MAX_RUN;
use crate::{Fatal, Policy, Stats};

pub(super) struct Clear {
    pub(super) pages: PageTable,
    pub(super) pool: Pool,
    policy: Mutex<Chooser>,
    faults: AtomicU64,
    prefetched: AtomicU64,
}

impl Clear {
    pub(super) fn new(pages: PageTable, pool: Pool, policy: Policy) -> Self {
        Self {
            policy: Mutex::new(Chooser::new(policy, pages.len(), pool.usage().budget)),
            pages,
            pool,
            faults: AtomicU64::new(0),
            prefetched: AtomicU64::new(0),
        }
    }

    /// What to bring in for a fault on `page`.
    pub(super) fn plan(&self, page: usize) -> Plan {
        let mut policy = self.policy.lock();
        let (plan, pace) = (policy.plan(page), policy.lists.budget.pace);
        drop(policy);
        self.pool.set_pace(pace);
        plan
    }

    /// Lists `pages`, which are about to be mapped. A thread may be waiting for the first.
    pub(super) fn admit(&self, mut pages: Range<usize>, is_awaited: bool) {
        let mut policy = self.policy.lock();
        if is_awaited && let Some(page) = pages.next() {
            policy.lists.faulted(page);
            self.faults.fetch_add(1, Relaxed);
        }
        self.prefetched.fetch_add(pages.len() as u64, Relaxed);
        pages.for_each(|page| policy.lists.prefetched(page));
    }

    /// Lists a page that an unlock is about to map again.
    pub(super) fn readmit(&self, page: usize) {
        self.policy.lock().lists.faulted(page);
    }

    /// Unmaps up to `count` of the policy's victims, unless no slot is empty.
    pub(super) fn take_victims<'a>(
        &'a self,
        gated: Gated<'a>,
        count: usize,
    ) -> Result<Option<Frames<'a>>, Fatal> {
        let Some(vacancy) = self.pool.vacancy(gated, count) else {
            return Ok(None);
        };
        let mut victims = Batch::new();
        self.policy.lock().lists.evict(vacancy.len(), |number| {
            let page = self.pages.try_lock(number).and_then(Page::mapped);
            page.map(|page| victims.push(page)).is_some()
        });
        self.unmap(vacancy, victims).map(Some)
    }

    /// Splits a batch off the front of `pages`, and unmaps those of it that are in Clear and not
    /// busy, unless no slot is empty.
    pub(super) fn take_first_of<'a>(
        &'a self,
        gated: Gated<'a>,
        pages: &mut &[usize],
    ) -> Result<Option<Frames<'a>>, Fatal> {
        let Some(vacancy) = self.pool.vacancy(gated, pages.len().min(MAX_RUN)) else {
            return Ok(None);
        };
        let numbers = pages.split_off(..vacancy.len()).unwrap_or_default();
        let lock = |&number| self.pages.try_lock(number)?.mapped();
        let victims = numbers.iter().filter_map(lock).collect();
        self.unlist_and_unmap(vacancy, victims).map(Some)
    }

    /// Unmaps `page`, unless no slot is empty.
    pub(super) fn take_page<'a>(
        &'a self,
        gated: Gated<'a>,
        page: Mapped<'a>,
    ) -> Result<Option<Frames<'a>>, Fatal> {
        let unmap = |vacancy| self.unlist_and_unmap(vacancy, Batch::from_iter([page]));
        self.pool.vacancy(gated, 1).map(unmap).transpose()
    }

    fn unlist_and_unmap<'a>(
        &'a self,
        vacancy: Vacancy<'a>,
        pages: Batch<Mapped<'a>>,
    ) -> Result<Frames<'a>, Fatal> {
        let mut policy = self.policy.lock();
        for page in &pages {
            policy.lists.remove(page.number());
        }
        drop(policy);
        self.unmap(vacancy, pages)
    }

    /// Pages that the kernel has pinned stay in Clear, and go back on the lists.
    fn unmap<'a>(
        &'a self,
        vacancy: Vacancy<'a>,
        pages: Batch<Mapped<'a>>,
    ) -> Result<Frames<'a>, Fatal> {
        vacancy.fill(pages, |pinned| {
            self.policy.lock().lists.spared(pinned.number());
        })
    }

    /// The pages in Clear, in rising order.
    pub(super) fn listed(&self) -> Vec<usize> {
        self.policy.lock().lists.pages()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.policy.lock().lists.len() == 0
    }

    /// Ages every page, and returns the idle ones in rising order.
    pub(super) fn find_idle(&self) -> Vec<usize> {
        self.policy.lock().lists.sweep()
    }

    /// Notes a hit on `page`. Returns whether that bears out a guess.
    pub(super) fn touched(&self, page: usize) -> bool {
        self.policy.lock().lists.touched(page)
    }

    pub(super) fn policy(&self) -> Policy {
        self.policy.lock().lists.policy()
    }

    /// Makes the policy choose for a `budget`, which the pool may still be on its way to.
    pub(super) fn aim_at(&self, budget: Budget) {
        self.policy.lock().lists.budget = budget;
    }

    /// Wipes every frame, in a time that does not grow with the memory's size. Nobody may be inside
    /// the gate.
    pub(super) fn wipe_listed(&self) -> io::Result<()> {
        let mut policy = self.policy.lock();
        let pages = policy.lists.pages();
        pages.iter().for_each(|&page| policy.lists.remove(page));
        drop(policy);
        self.pool.wipe(&pages)
    }

    pub(super) fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub(super) fn prefetched(&self) -> u64 {
        self.prefetched.load(Relaxed)
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        let usage = self.pool.usage();
        stats.pages = usage.budget.pages;
        stats.resident = usage.resident;
        stats.peak = usage.peak;
        stats.frames = usage.frames + BOUNCE_FRAMES;
        stats.public = self.pool.count_public();
        stats.faults = self.faults();
        stats.prefetched = self.prefetched();
        stats.metadata_bytes += self.pages.len() + self.policy.lock().metadata_bytes();
    }
}
