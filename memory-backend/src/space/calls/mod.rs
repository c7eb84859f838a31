//! Makes the program's calls that change its mappings, and keeps the tables in step.
//!
//! Any call may fail, or fail halfway. So pages are sealed before a call that would drop them, and
//! their ciphertext goes only once the kernel has really unmapped them.

pub(super) mod adopt;
mod advise;
mod map;
mod pins;
mod remap;

use std::io;
use std::ops::Range;

use libc::{ENOMEM, EPERM};
use rustix::process::{Resource, getrlimit};

use super::frames::is;
use super::pager::Space;
use super::pages::Reason;
use super::paging::Fate;
use super::regions::Traits;
use crate::{Fatal, PAGE_SIZE};

/// The outcome of a call.
pub enum Answer {
    /// What the system call returned.
    Done(io::Result<usize>),
    /// No paged memory is involved, so the program can make the call itself.
    NotPaged,
}

/// The inner error is the program's to see. The outer one ends it.
type Outcome<T> = Result<io::Result<T>, Fatal>;

fn refusal<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

/// The pages of a range, or none if the kernel would refuse it.
fn pages(address: usize, len: usize) -> Range<usize> {
    match address.checked_add(len) {
        Some(end) if address.is_multiple_of(PAGE_SIZE) && end < 1 << 56 => {
            address / PAGE_SIZE..end.div_ceil(PAGE_SIZE)
        }
        _ => 0..0,
    }
}

impl Space {
    /// Whether any of the range is paged.
    pub fn overlaps(&self, address: usize, len: usize) -> bool {
        let start = address - address % PAGE_SIZE;
        self.regions
            .overlaps(&pages(start, len.saturating_add(address - start)))
    }

    /// `mseal`. From now on the other calls refuse to change the range.
    pub fn mseal(&mut self, address: usize, len: usize) -> Answer {
        let all = pages(address, len);
        if !self.regions.overlaps(&all) {
            return Answer::NotPaged;
        } else if !self.program.is_mapped(&all) {
            return Answer::Done(refusal(ENOMEM));
        }
        for (part, mut traits) in Vec::from_iter(self.regions.parts(&all)) {
            traits.is_immutable = true;
            self.regions.insert(part, traits);
        }
        let mut gaps = self.regions.gaps(&all).into_iter();
        let sealed = gaps.try_for_each(|gap| self.program.call_on(libc::SYS_mseal, &gap, 0));
        Answer::Done(sealed.map(|()| 0))
    }

    /// The address of the range's first page that [`Self::mseal`] protects.
    pub fn first_immutable(&self, address: usize, len: usize) -> Option<usize> {
        self.regions
            .first_immutable(&pages(address, len))
            .map(|page| page * PAGE_SIZE)
    }

    /// Makes a `call` that unmaps or replaces `pages` if it succeeds.
    fn replace(
        &mut self,
        pages: Range<usize>,
        call: impl FnOnce() -> io::Result<usize>,
    ) -> Outcome<usize> {
        if self.regions.first_immutable(&pages).is_some() {
            return Ok(refusal(EPERM));
        }
        let aside = match self.vacate(self.pages.clear_in(pages.clone()), Fate::Seal)? {
            Ok(aside) => aside,
            Err(error) => return Ok(Err(error)),
        };
        let result = call();
        if result.is_ok() {
            self.forget(pages)?;
        } else {
            self.forget_vanished(&pages)?;
            self.put_back(aside)?;
        }
        Ok(result)
    }

    /// A limit that also counts ciphertext must fail the program's call, and not a later eviction.
    /// So under one, the arena is mapped before what it is for.
    fn reserve(&mut self, more: usize, traits: Traits) -> io::Result<()> {
        let limit = |resource| getrlimit(resource).current;
        let (limit, pages) = match (limit(Resource::As), limit(Resource::Data)) {
            (Some(limit), _) => (limit, self.regions.pages.saturating_add(more)),
            (None, Some(limit)) if !traits.is_reservation => (
                limit,
                (self.regions.pages - self.regions.reserved).saturating_add(more),
            ),
            _ => return Ok(()),
        };
        let fits = pages as u64 <= limit / (2 * PAGE_SIZE as u64);
        match fits && self.store.reserve(pages).is_ok() {
            true => Ok(()),
            false => refusal(ENOMEM),
        }
    }

    /// Starts to page a range, as zeros.
    fn claim(&mut self, pages: Range<usize>, traits: Traits) -> Outcome<()> {
        if pages.is_empty() {
            return Ok(Ok(()));
        }
        self.forget(pages.clone())?;
        let mapping = self.program.at(pages.clone());
        let protected = self.headroom.lend(|| {
            mapping.prefer(libc::MADV_NOHUGEPAGE)?;
            mapping.advise(mapping.all(), libc::MADV_DONTDUMP)?;
            // A frame that a child shared could be neither moved nor wiped.
            mapping.advise(mapping.all(), libc::MADV_WIPEONFORK)?;
            mapping.exempt_from_numa_balancing()?;
            self.watch(&pages)
        });
        Ok(protected.map(|()| self.regions.insert(pages, traits)))
    }

    /// Has the kernel report the faults of a range, and keep its frames from swap.
    pub(super) fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        let mapping = self.program.at(pages.clone());
        self.frames.lock(&mapping)?;
        self.frames.uffd.register(&mapping)
    }

    /// Counts in the frames that other threads have got from the kernel while a range was not
    /// watched. In place of a sealed page, such a frame is wrong data.
    fn count_in_touched(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        let (mapping, mut missed) = (self.program.at(pages.clone()), None);
        let listed = mapping.for_each_present(|nth| {
            let page = pages.start + nth;
            let entry = self.pages.table.get(page);
            if !entry.in_clear {
                missed = missed.or(entry.slot.map(|_| page));
                self.pages.set_clear(page, Reason::Guess);
            }
        });
        listed.map_err(Fatal::during("look at a new mapping"))?;
        self.stats.peak = self.stats.peak.max(self.pages.resident());
        match missed {
            Some(page) => Err(Fatal::Race(page * PAGE_SIZE)),
            None => self.shrink_to_budget()?.then_some(()).ok_or(Fatal::Pinned),
        }
    }

    /// The paged parts of a range that are no longer private, anonymous memory.
    fn vanished(&self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let is_anonymous = |part: &Range<usize>| {
            let advised = self.program.advise(part, libc::MADV_WIPEONFORK);
            !advised.is_err_and(|error| is(&error, &[libc::EINVAL, ENOMEM]))
        };
        let parts = self.regions.parts(pages);
        parts
            .flat_map(|(part, _)| self.program.parts_failing(part, &is_anonymous))
            .collect()
    }

    pub(super) fn forget_vanished(&mut self, pages: &Range<usize>) -> Result<(), Fatal> {
        self.vanished(pages)
            .into_iter()
            .try_for_each(|part| self.forget(part))
    }

    /// Stops paging a range that has been unmapped or replaced.
    pub(super) fn forget(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        self.regions.remove(pages.clone());
        self.erase(pages.clone())?;
        self.pages.table.tidy(pages);
        Ok(())
    }

    /// Makes zero pages of a range that has no frames.
    pub(super) fn erase(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        self.kept.forget(&pages);
        self.store.discard(self.pages.erase(pages))
    }
}
