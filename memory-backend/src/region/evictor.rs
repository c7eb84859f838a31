//! Takes pages out of Clear: to keep frames free, to shrink or empty Clear, or to discard them.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Page, State};
use crate::policy::budget::Budget;
use crate::region::engine::Engine;
use crate::region::gate::IfLocked;
use crate::region::pool::{Chore, Frames, Vacancy};
use crate::units::MAX_RUN;
use crate::{AccessError, Fatal, ResizeError};

/// The pause when every page that could be evicted is busy or pinned.
const BACK_OFF: Duration = Duration::from_millis(1);
/// How long a shrink may make no progress before it is given up.
const PINNED_FOR_GOOD: Duration = Duration::from_secs(5);
/// How long emptying Clear waits for pins to end.
const PINNED_IN_PASSING: Duration = Duration::from_millis(200);

/// Pages that no thread or vCPU can reach any more, with their frames. Only these are sealed, so
/// no write can race the cipher.
pub(crate) struct Unmapped<'engine> {
    frames: Frames<'engine>,
    pages: Batch<'engine>,
}

impl<'engine> Unmapped<'engine> {
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (&mut Page<'engine>, &mut [u8])> {
        self.pages.iter_mut().zip(self.frames.iter_mut())
    }

    pub(crate) fn seal(mut self, crypt: &Crypt) -> Result<(), Fatal> {
        crypt.with_cipher(|cipher| {
            (self.iter_mut()).try_for_each(|(page, frame)| cipher.seal(page, frame))
        })
    }
}

impl Engine {
    /// The body of the evictor thread: keeps the free frames between the watermarks.
    pub(crate) fn evict_in_background(&self) {
        let flush = || {
            self.pool.flush_idle();
            Ok(())
        };
        loop {
            let done = match self.pool.next_chore() {
                Chore::Evict => self.refill(),
                Chore::Flush => self.step(IfLocked::Wait, flush),
                Chore::Exit => return,
            };
            if done.is_err() {
                return;
            }
        }
    }

    fn refill(&self) -> Result<(), AccessError> {
        loop {
            let usage = self.pool.usage();
            if usage.available >= usage.budget.high() {
                return Ok(());
            }
            if self.evict_one_pace(usage.budget)? == 0 {
                sleep(BACK_OFF);
            }
        }
    }

    /// A pager's share of the evictor's work.
    pub(crate) fn top_up(&self) {
        let usage = self.pool.usage();
        if usage.budget.evicts_inline() && usage.available < usage.budget.low() {
            // It fails only after a wipe.
            let _ = self.evict_one_pace(usage.budget);
        }
    }

    fn evict_one_pace(&self, budget: Budget) -> Result<usize, AccessError> {
        self.step(IfLocked::Wait, || {
            self.sample_recency(budget.sample_interval(self.pages.len()))?;
            self.evict_batch(budget.pace)
        })
    }

    /// Seals up to `count` of the policy's victims, and returns how many there were.
    pub(crate) fn evict_batch(&self, count: usize) -> Result<usize, Fatal> {
        let Some(mut vacancy) = self.pool.vacancy(count) else {
            return Ok(0);
        };
        let mut victims = Batch::new();
        self.policy.lock().lists.evict(vacancy.len(), |number| {
            let page = self.pages.try_lock(number);
            page.map(|page| victims.push(page)).is_some()
        });
        let unmapped = self.unmap(victims, &mut vacancy)?;
        let count = unmapped.pages.len();
        unmapped.seal(&self.crypt)?;
        self.counters.evictions.fetch_add(count as u64, Relaxed);
        Ok(count)
    }

    /// Takes out of Clear those of `pages` that are in it, and neither busy nor pinned. `seal` must
    /// give each a new state.
    pub(crate) fn evict_these(
        &self,
        mut pages: &[usize],
        mut seal: impl FnMut(Unmapped<'_>) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        while !pages.is_empty() && !self.gate.is_shut() {
            self.pool.trim()?;
            let Some(mut vacancy) = self.pool.vacancy(pages.len().min(MAX_RUN)) else {
                return Ok(());
            };
            let these = pages.split_off(..vacancy.len()).unwrap_or_default();
            let locked = these.iter().filter_map(|&page| self.pages.try_lock(page));
            let victims: Batch<'_> = locked.filter(|page| page.state == State::Clear).collect();
            let mut policy = self.policy.lock();
            victims
                .iter()
                .for_each(|page| policy.lists.remove(page.number()));
            drop(policy);
            let unmapped = self.unmap(victims, &mut vacancy)?;
            (self.counters.evictions).fetch_add(unmapped.pages.len() as u64, Relaxed);
            seal(unmapped)?;
        }
        Ok(())
    }

    /// Evicts every page, for a caller that holds the gate. Returns false if some stay pinned.
    pub(crate) fn empty_clear(
        &self,
        mut seal: impl FnMut(Unmapped<'_>) -> Result<(), Fatal>,
    ) -> Result<bool, Fatal> {
        let mut pinned_since = None;
        loop {
            let clear = self.policy.lock().lists.pages();
            self.evict_these(&clear, &mut seal)?;
            self.pool.trim_to(0)?;
            if self.policy.lock().lists.len() == 0 {
                return Ok(true);
            } else if self.gate.is_shut()
                || pinned_since.get_or_insert_with(Instant::now).elapsed() > PINNED_IN_PASSING
            {
                return Ok(false);
            }
            sleep(BACK_OFF);
        }
    }

    /// Unmaps `pages` with one call for each run. Those that the kernel has pinned stay in Clear.
    fn unmap<'a>(
        &'a self,
        mut pages: Batch<'a>,
        vacancy: &mut Vacancy<'a>,
    ) -> Result<Unmapped<'a>, Fatal> {
        pages.sort_unstable_by_key(Page::number);
        let mut done = 0;
        while let Some(first) = pages.get(done).map(Page::number) {
            let run = pages[done..].iter().zip(first..);
            let len = run.take_while(|(page, n)| page.number() == *n).count();
            match vacancy.unmap(first..first + len) {
                Ok(()) => done += len,
                Err(partial) if partial.error.raw_os_error() == Some(libc::EBUSY) => {
                    done += partial.moved;
                    let pinned = pages.remove(done);
                    self.policy.lock().lists.spared(pinned.number());
                }
                Err(partial) => return Err(Fatal::during("unmap a page")(partial.error)),
            }
        }
        let frames = vacancy.take_frames();
        Ok(Unmapped { frames, pages })
    }

    /// Returns once no more than `pages` frames exist. Hold `resizing`.
    pub(crate) fn resize(&self, pages: usize) -> Result<(), ResizeError> {
        let wanted = Budget::new(pages, self.threads, self.pages.len())?;
        let before = self.pool.usage().budget;
        self.policy.lock().lists.budget = wanted;
        let result = self.shrink_to(wanted.frames);
        let budget = if result.is_ok() { wanted } else { before };
        self.policy.lock().lists.budget = budget;
        self.pool.set_budget(budget);
        result
    }

    /// Lowers the limit a batch at a time, so that faults are served all the while.
    fn shrink_to(&self, target: usize) -> Result<(), ResizeError> {
        let (mut fewest, mut progress) = (usize::MAX, Instant::now());
        loop {
            let frames = self.pool.lower_limit(target, MAX_RUN);
            if self.gate.is_shut() {
                return Err(ResizeError::Wiped);
            } else if frames <= target {
                return Ok(());
            } else if frames < fewest {
                (fewest, progress) = (frames, Instant::now());
            } else if progress.elapsed() > PINNED_FOR_GOOD {
                return Err(ResizeError::Pinned);
            }
            let evicted = self.step(IfLocked::Fail, || {
                let evicted = self.evict_batch(self.pool.usage().budget.batch)?;
                self.pool.trim().map(|()| evicted)
            });
            match evicted {
                Ok(0) => sleep(BACK_OFF),
                Err(AccessError::Locked) => return Err(ResizeError::Locked),
                _ => {}
            }
        }
    }

    /// Makes `number` a zero page. Returns false if it is pinned, or no slot is empty just now.
    pub(crate) fn discard(&self, number: usize) -> Result<bool, Fatal> {
        let mut page = self.pages.lock(number);
        if page.state != State::Clear {
            return self.crypt.discard(&mut page).map(|()| true);
        }
        let Some(mut vacancy) = self.pool.vacancy(1) else {
            return self.pool.trim().map(|()| false);
        };
        let mut unmapped = self.unmap(Batch::from_iter([page]), &mut vacancy)?;
        let Some(page) = unmapped.pages.first_mut() else {
            return Ok(false);
        };
        self.policy.lock().lists.remove(number);
        self.crypt.discard(page)?;
        drop(unmapped);
        self.pool.trim().map(|()| true)
    }
}
