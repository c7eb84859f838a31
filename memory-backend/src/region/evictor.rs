//! An eviction: unmap, seal in place, wipe. It keeps frames free, empties Clear or discards pages.
//!
//! Every eviction seals, since nothing reliable says that a page is unchanged. Only a page that
//! turns out to be public is spared that.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::gate::{Gated, IfLocked, Mode};
use super::pool::{Chore, Frames};
use super::publisher::Publisher;
use super::recency::Sampler;
use super::steps::Steps;
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Page, Unmapped};
use crate::crypt::public::PublicBytes;
use crate::policy::budget::Budget;
use crate::sys::sync::sleep;
use crate::units::{BACK_OFF, MAX_RUN};
use crate::{AccessError, ActionError, Fatal, Stats};

/// How long emptying Clear waits for pins to end.
const PINNED_IN_PASSING: Duration = Duration::from_millis(200);

pub(super) struct Evictor {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    sampler: Arc<Sampler>,
    publisher: Arc<Publisher>,
    evictions: AtomicU64,
}

impl Evictor {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        sampler: Arc<Sampler>,
        publisher: Arc<Publisher>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            sampler,
            publisher,
            evictions: AtomicU64::new(0),
        }
    }

    /// The body of the evictor thread: keeps the free frames between the watermarks.
    pub(super) fn run(&self) {
        let pool = &self.clear.pool;
        loop {
            let done = match pool.next_chore() {
                Chore::Evict => self.refill(),
                Chore::Flush => self.steps.run(IfLocked::Wait, |gated| pool.flush(gated)),
                Chore::Exit => return,
            };
            if done.is_err() {
                return;
            }
        }
    }

    fn refill(&self) -> Result<(), AccessError> {
        loop {
            let usage = self.clear.pool.usage();
            if usage.available >= usage.budget.high() {
                return Ok(());
            }
            if self.evict_one_pace(usage.budget)? == 0 {
                sleep(BACK_OFF);
            }
        }
    }

    /// A pager's share of that work.
    pub(super) fn top_up(&self) {
        let usage = self.clear.pool.usage();
        if usage.budget.evicts_inline() && usage.available < usage.budget.low() {
            // It fails only after a wipe.
            let _ = self.evict_one_pace(usage.budget);
        }
    }

    fn evict_one_pace(&self, budget: Budget) -> Result<usize, AccessError> {
        let interval = budget.sample_interval(self.clear.pages.len());
        self.steps.run(IfLocked::Wait, |gated| {
            self.sampler.sample(gated, interval)?;
            self.evict(gated, budget.pace)
        })
    }

    /// Seals up to `count` of the policy's victims, and returns how many there were.
    pub(super) fn evict(&self, gated: Gated<'_>, count: usize) -> Result<usize, Fatal> {
        let Some(frames) = self.clear.take_victims(gated, count)? else {
            return Ok(0);
        };
        let count = frames.len();
        self.publisher.publish_or_seal(gated, frames)?;
        self.evictions.fetch_add(count as u64, Relaxed);
        Ok(count)
    }

    /// Puts the pages into Crypt. Dropping the frames then wipes and frees them.
    fn seal(&self, mut frames: Frames<'_>) -> Result<(), Fatal> {
        self.crypt
            .with_cipher(|cipher| frames.for_each(|page, frame| cipher.seal(page, frame)))
    }

    /// Gets frames for the first of `pages`, or more of them, evicting here if the evictor thread has
    /// fallen behind. Returns `None` if it is time to `give_up`.
    pub(super) fn make_room<'a>(
        &'a self,
        gated: Gated<'a>,
        pages: &mut Batch<Unmapped<'a>>,
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Frames<'a>>, Fatal> {
        let pool = &self.clear.pool;
        while !give_up() {
            if let Some(frames) = pool.take(gated, pages)? {
                return Ok(Some(frames));
            }
            if self.evict(gated, pages.len().max(pool.usage().budget.pace))? == 0 {
                pool.wait_for_frames();
            }
        }
        Ok(None)
    }

    /// Evicts those of `pages` that are in Clear, and neither busy nor pinned.
    pub(super) fn evict_these(&self, gated: Gated<'_>, pages: &[usize]) -> Result<(), Fatal> {
        self.take_out(gated, pages, |frames| {
            self.publisher.publish_or_seal(gated, frames)
        })
    }

    /// The same into Crypt, with the public ones too, for a caller that is alone in the gate.
    pub(super) fn seal_these(&self, gated: Gated<'_>, pages: &[usize]) -> Result<(), Fatal> {
        self.take_out(gated, pages, |frames| self.seal(frames))?;
        self.publisher.retract_these(gated, pages)
    }

    /// Tells the policy of the hits so far.
    pub(super) fn sample_hits(&self) -> Result<(), AccessError> {
        let sample = |gated: Gated<'_>| self.sampler.sample(gated, 0);
        self.steps.run(IfLocked::Fail, sample)
    }

    /// Seals the pages that have gone unused for long enough.
    pub(super) fn evict_idle(&self) -> Result<(), AccessError> {
        let steps = &self.steps;
        self.sample_hits()?;
        for pages in self.clear.find_idle().chunks(MAX_RUN) {
            steps.run(IfLocked::Fail, |gated| self.evict_these(gated, pages))?;
        }
        Ok(())
    }

    /// Seals every page.
    pub(super) fn evict_all(&self) -> Result<(), ActionError> {
        self.steps.run_alone(Mode::Open, Mode::Open, |gated| {
            let is_empty = self.empty_clear(gated, |frames| self.seal(frames))?;
            Ok(is_empty.then_some(()))
        })
    }

    /// Hands every page to `seal`, for a caller that is alone in the gate. Returns false if some
    /// stay pinned.
    pub(super) fn empty_clear(
        &self,
        gated: Gated<'_>,
        mut seal: impl FnMut(Frames<'_>) -> Result<(), Fatal>,
    ) -> Result<bool, Fatal> {
        let mut pinned_since = None;
        loop {
            self.take_out(gated, &self.clear.listed(), &mut seal)?;
            self.clear.pool.trim_to(gated, 0)?;
            if self.clear.is_empty() {
                return Ok(true);
            } else if self.steps.gate.is_shut()
                || pinned_since.get_or_insert_with(Instant::now).elapsed() > PINNED_IN_PASSING
            {
                return Ok(false);
            }
            sleep(BACK_OFF);
        }
    }

    fn take_out(
        &self,
        gated: Gated<'_>,
        mut pages: &[usize],
        mut seal: impl FnMut(Frames<'_>) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        while !pages.is_empty() && !self.steps.gate.is_shut() {
            self.clear.pool.trim(gated)?;
            let Some(frames) = self.clear.take_first_of(gated, &mut pages)? else {
                break;
            };
            self.evictions.fetch_add(frames.len() as u64, Relaxed);
            seal(frames)?;
        }
        Ok(())
    }

    /// Makes `number` a zero page. It waits while the page is pinned, or no slot is empty.
    pub(super) fn discard(&self, number: usize) -> Result<(), AccessError> {
        self.replace(number, None)
    }

    /// The same, or a public page with these `bytes`.
    pub(super) fn replace(
        &self,
        number: usize,
        bytes: Option<PublicBytes<'_>>,
    ) -> Result<(), AccessError> {
        let attempt = |gated: Gated<'_>| {
            let page = self.vacate(gated, number)?;
            let is_done = page.is_some();
            if let Some((page, bytes)) = page.zip(bytes) {
                self.publisher.publish(gated, page, bytes)?;
            }
            Ok(is_done)
        };
        while !self.steps.run(IfLocked::Fail, attempt)? {
            sleep(BACK_OFF);
        }
        Ok(())
    }

    /// Returns it as a zero page, unless it is pinned or no slot is empty.
    fn vacate<'a>(
        &'a self,
        gated: Gated<'a>,
        number: usize,
    ) -> Result<Option<Unmapped<'a>>, Fatal> {
        let mut discard = |page: &mut Unmapped<'_>, _: &mut [u8]| self.crypt.discard(page);
        match self.clear.pages.lock(number) {
            Page::Unmapped(mut page) => self.crypt.discard(&mut page).map(|()| Some(page)),
            Page::Public(page) => {
                let run = Batch::from_iter([page]);
                Ok(self.publisher.withdraw(gated, run, &mut discard)?.pop())
            }
            Page::Mapped(page) => {
                let mut vacated = None;
                if let Some(mut frames) = self.clear.take_page(gated, page)? {
                    frames.for_each(discard)?;
                    vacated = frames.into_pages().pop();
                }
                self.clear.pool.trim(gated).map(|()| vacated)
            }
        }
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.evictions = self.evictions.load(Relaxed);
    }
}
