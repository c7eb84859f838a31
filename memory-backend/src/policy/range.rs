//! A Clear whose size follows the work, between two bounds.
//!
//! It doubles when it is full and faults take a noticeable share of the time. The faults that filled it
//! count too, since each page that is sealed before it grows comes back by a fault of its own.
//!
//! A large Clear has no faults whether or not the work goes on, so only a trial can show that it is over.
//! After a calm spell Clear shrinks by a small step, and each step that costs nothing doubles the next.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::budget::default_clear_pages;
use crate::Stats;

/// The pager may take one part in this many of the time. The work loses some three times as much.
const TOLERATED: u32 = 50;
/// How far it may run ahead of that. So a stray fault changes nothing.
const BURST: Duration = Duration::from_millis(1);
/// The time from the last thrashing to the first step down.
const CALM: Duration = Duration::from_secs(10);
const BETWEEN_STEPS: Duration = Duration::from_secs(1);
/// The first step gives up one page in this many.
const FIRST_STEP: usize = 16;

/// The sizes that Clear may have, in pages. A fixed size is a range of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClearRange {
    least: usize,
    most: usize,
}

impl ClearRange {
    /// `None` if `most` is less than `least`.
    pub fn new(least: usize, most: usize) -> Option<Self> {
        (least <= most).then_some(Self { least, most })
    }

    /// Reads `SIZE` or `LEAST..MOST`, with `pages` for each size.
    pub fn parse(text: &str, pages: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        Self::new(pages(least)?, pages(most)?)
    }

    /// The size that Clear starts at, and falls back to.
    pub fn least(self) -> usize {
        self.least
    }

    /// The bound on plaintext.
    pub fn most(self) -> usize {
        self.most
    }

    /// The same, with no size below `pages`.
    pub fn at_least(self, pages: usize) -> Self {
        let [least, most] = [self.least, self.most].map(|bound| bound.max(pages));
        Self { least, most }
    }

    /// Sets the least and the most. They take in the size, which a resize may not have changed yet.
    pub fn count_into(self, stats: &mut Stats) {
        stats.least_pages = self.least.min(stats.pages);
        stats.most_pages = self.most.max(stats.pages);
    }

    /// The size in the range that is closest to `pages`.
    pub(crate) fn nearest(self, pages: usize) -> usize {
        pages.min(self.most).max(self.least)
    }
}

impl Default for ClearRange {
    /// That of one thread.
    fn default() -> Self {
        default_clear_pages(1).into()
    }
}

impl From<usize> for ClearRange {
    fn from(pages: usize) -> Self {
        let (least, most) = (pages, pages);
        Self { least, most }
    }
}

impl fmt::Display for ClearRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.least == self.most {
            true => write!(out, "{}", self.most),
            false => write!(out, "{}..{}", self.least, self.most),
        }
    }
}

/// Chooses the sizes within a range. It reads no clock: each call is given the memory's age.
pub(crate) struct Follower {
    pub(crate) range: ClearRange,
    /// The time at which the pager would be within its share again.
    paid_at: Duration,
    next_step_at: Duration,
    /// The next step gives up one page in this many.
    step: usize,
    /// The pager's time since the last step.
    paging: Duration,
}

impl Follower {
    pub(crate) fn new(range: ClearRange, now: Duration) -> Self {
        Self {
            range,
            paid_at: now,
            next_step_at: now + CALM,
            step: FIRST_STEP,
            paging: Duration::ZERO,
        }
    }

    /// Notes that a fault `took` so long. Returns whether the pager is over its share.
    pub(crate) fn is_busy_after(&mut self, took: Duration, now: Duration) -> bool {
        // A pager that has lost its core for a while is no sign of thrashing.
        let (took, brim) = (took.min(BURST / 2), now + BURST * TOLERATED);
        self.paging += took;
        self.paid_at = brim.min(self.paid_at.max(now) + took * TOLERATED);
        self.paid_at == brim
    }

    /// Returns the size to grow to, for a busy pager whose Clear of `pages` is full.
    pub(crate) fn grown(&mut self, pages: usize, now: Duration) -> Option<usize> {
        (self.next_step_at, self.step) = (now + CALM, FIRST_STEP);
        Some(self.range.nearest(pages.saturating_mul(2))).filter(|&larger| larger > pages)
    }

    /// Returns the size to shrink to, if it is time, for a Clear of `pages` that has `used` so many.
    pub(crate) fn shrunk(&mut self, pages: usize, used: usize, now: Duration) -> Option<usize> {
        if now < self.next_step_at {
            return None;
        } else if std::mem::take(&mut self.paging) > BURST {
            self.step = FIRST_STEP;
        }
        let used = used.min(pages);
        let smaller = self.range.nearest(used - used / self.step);
        (self.next_step_at, self.step) = (now + BETWEEN_STEPS, (self.step / 2).max(2));
        (smaller < pages).then_some(smaller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAULT: Duration = Duration::from_micros(20);
    const SECOND: Duration = Duration::from_secs(1);

    /// Work that faults without a pause for as long as its pages do not fit.
    struct Work {
        follower: Follower,
        pages: usize,
        now: Duration,
        paging: Duration,
    }

    impl Work {
        fn within(least: usize, most: usize) -> Self {
            let (range, now) = (ClearRange::new(least, most).unwrap(), Duration::ZERO);
            Self {
                follower: Follower::new(range, now),
                pages: least,
                now,
                paging: now,
            }
        }

        fn run(&mut self, working_set: usize, seconds: u32) {
            for _ in 0..seconds {
                let end = self.now + SECOND;
                while working_set > self.pages && self.now < end {
                    (self.now, self.paging) = (self.now + 2 * FAULT, self.paging + FAULT);
                    if self.follower.is_busy_after(FAULT, self.now) {
                        self.take(Follower::grown);
                    }
                }
                self.now = end;
                self.take(|it, pages, now| it.shrunk(pages, pages, now));
            }
        }

        fn take(&mut self, ask: impl Fn(&mut Follower, usize, Duration) -> Option<usize>) {
            self.pages = ask(&mut self.follower, self.pages, self.now).unwrap_or(self.pages);
            assert_eq!(self.follower.range.nearest(self.pages), self.pages);
        }
    }

    #[test]
    fn it_grows_within_milliseconds_and_falls_back_within_twenty_seconds() {
        let mut work = Work::within(1024, 32_768);
        work.run(20_000, 1);
        assert_eq!(work.pages, 32_768);
        assert!(work.paging < Duration::from_millis(6), "{:?}", work.paging);
        work.run(0, 8);
        assert_eq!(work.pages, 32_768);
        work.run(0, 11);
        assert_eq!(work.pages, 1024);
    }

    #[test]
    fn work_that_still_thrashes_keeps_the_most() {
        let mut work = Work::within(128, 1000);
        work.run(5000, 1);
        for _ in 0..15 {
            work.run(5000, 1);
            assert_eq!(work.pages, 1000);
        }
    }

    #[test]
    fn rare_faults_and_one_slow_fault_change_nothing() {
        let mut follower = Work::within(1024, 32_768).follower;
        assert!(!follower.is_busy_after(SECOND, Duration::ZERO));
        for nth in 1..100_000 {
            assert!(!follower.is_busy_after(FAULT, nth * 60 * FAULT));
        }
    }

    #[test]
    fn any_work_stays_in_the_range_and_steady_work_loses_little() {
        let mut rng = fastrand::Rng::with_seed(26);
        for _ in 0..200 {
            let least = rng.usize(128..4096);
            let most = least + rng.usize(..100_000);
            let mut work = Work::within(least, most);
            (0..5).for_each(|_| work.run(rng.usize(..=most), rng.u32(..60)));
            assert!(work.paging < work.now / 500 + 10 * BURST);
            work.run(0, 25);
            assert_eq!(work.pages, least);
        }
    }

    #[test]
    fn a_range_reads_back_and_never_falls() {
        let read = |text| ClearRange::parse(text, |size| size.parse().ok());
        for text in ["1024", "1024..32768"] {
            assert_eq!(read(text).unwrap().to_string(), text);
        }
        assert_eq!(["2..1", "..1", "1..", "1..2..3"].map(read), [None; 4]);
    }
}
