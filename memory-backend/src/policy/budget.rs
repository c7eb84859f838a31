//! How the frames of Clear are shared out.
//!
//! ```text
//! | bounce reserve | free (low..high) | guarded | cold | hot |
//!                  |<---------------- frames --------------->|
//! ```
//!
//! The bounce reserve lets I/O go on without an eviction. The latest faults are guarded, because
//! one instruction can need 64 pages; a smaller guard looked better on traces, and was no better in
//! a guest. A free frame is one page less of the working set, so only as many are kept free as
//! recent faults have needed.

use crate::ResizeError;
use crate::units::MAX_RUN;

/// Frames set aside for [`Buffer`](crate::Buffer)s, so that I/O never waits for an eviction.
pub(crate) const BOUNCE_FRAMES: usize = 24;
/// The most pages that one instruction needs at once, page tables included.
const PAGES_PER_INSTRUCTION: usize = 64;
/// Cold pages, besides two for each page of the pace.
const COLD: usize = 8;
/// The fewest pages evicted at once.
pub(crate) const SLOWEST_PACE: usize = 4;

/// The smallest Clear under which `threads` threads are sure to make progress.
pub fn min_clear_pages(threads: usize) -> usize {
    threads.max(1).saturating_mul(2 * PAGES_PER_INSTRUCTION)
}

/// The size of Clear when none is chosen.
pub fn default_clear_pages(threads: usize) -> usize {
    min_clear_pages(threads).max(1024)
}

/// The shares for one size of Clear.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// The whole of Clear.
    pub(crate) pages: usize,
    /// The frames that circulate between the pool and the mapping.
    pub(crate) frames: usize,
    /// The most pages read ahead, or evicted, at once.
    pub(crate) batch: usize,
    /// The pages that a fault has lately brought in, up to `batch`: so many are evicted at once. A
    /// free frame is one page less of the working set, so only runs get more than a few.
    pub(crate) pace: usize,
    /// Every page fits.
    is_ample: bool,
    /// This many of the latest faults are never evicted, so every instruction gets to finish.
    pub(crate) guarded: usize,
    /// Its threads are many, and its hits cannot be seen.
    pub(crate) is_for_a_process: bool,
}

impl Budget {
    pub(crate) fn new(pages: usize, threads: usize, total: usize) -> Result<Self, ResizeError> {
        let min = min_clear_pages(threads);
        if pages < min {
            return Err(ResizeError::TooSmall { pages, min });
        }
        let frames = pages - BOUNCE_FRAMES;
        Ok(Self {
            pages,
            frames,
            batch: (pages / 32).clamp(8, MAX_RUN),
            pace: SLOWEST_PACE,
            is_ample: frames >= total,
            guarded: min / 2,
            is_for_a_process: false,
        })
    }

    /// The same for a whole process. Where Clear can spare them its runs are the longest, since each
    /// move interrupts the program's cores to flush their TLBs.
    pub(crate) fn for_a_process(pages: usize) -> Result<Self, ResizeError> {
        let mut budget = Self::new(pages, 1, usize::MAX)?;
        budget.is_for_a_process = true;
        if pages >= 16 * MAX_RUN {
            budget.batch = MAX_RUN;
        }
        Ok(budget)
    }

    /// The shares of another size, for as many threads.
    pub(crate) fn resized(&self, pages: usize, total: usize) -> Result<Self, ResizeError> {
        Self::new(pages, self.guarded / PAGES_PER_INSTRUCTION, total)
    }

    /// Whether so many `resident` pages leave no more room than an eviction makes.
    pub(crate) fn is_filled_by(&self, resident: usize) -> bool {
        !self.is_ample && resident + 3 * self.batch >= self.frames
    }

    /// The most pages that the policy may call hot. Enough stay cold for a guess to live to be used.
    pub(crate) fn hot(&self) -> usize {
        (self.frames - self.guarded).saturating_sub(4 * self.pace + COLD)
    }

    /// The faults between two samples of hits, in a memory of `total` pages. A sample costs a soft
    /// fault for each page in use, and a walk of the whole page table.
    pub(crate) fn sample_interval(&self, total: usize) -> usize {
        (self.pages / 4).max(total / 2048)
    }

    /// The evictor starts when fewer frames than this are free.
    pub(crate) fn low(&self) -> usize {
        if self.is_ample { 0 } else { self.pace }
    }

    /// Whether a pager tops up the free frames itself, once it has answered. To wake the evictor
    /// pays only for runs.
    pub(crate) fn evicts_inline(&self) -> bool {
        self.pace < 2 * SLOWEST_PACE
    }

    /// And it stops at this many.
    pub(crate) fn high(&self) -> usize {
        2 * self.low()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Budget {
        /// Far below the floor, so that a few pages race for the frames.
        pub(crate) fn tiny(frames: usize, batch: usize) -> Self {
            Self {
                pages: frames + BOUNCE_FRAMES,
                frames,
                batch,
                pace: batch,
                is_ample: false,
                guarded: 1,
                is_for_a_process: false,
            }
        }
    }

    #[test]
    fn every_allowed_size_leaves_each_thread_its_pages() {
        for threads in 1..=32 {
            let min = 128 * threads;
            assert!(Budget::new(min - 1, threads, 1 << 20).is_err());
            for pages in (min..min + 4096).chain([usize::MAX]) {
                let mut budget = Budget::new(pages, threads, 1 << 20).unwrap();
                budget.pace = budget.batch;
                assert_eq!(budget.guarded, 64 * threads);
                let others = BOUNCE_FRAMES + budget.high() + budget.batch + budget.hot();
                assert!(budget.guarded + others <= pages, "{budget:?}");
            }
        }
    }
}
