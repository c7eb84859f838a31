//! How the frames of Clear are shared out.
//!
//! ```text
//! | bounce reserve | free (low..high) | guarded | cold | hot |
//!                  |<---------------- frames --------------->|
//! ```

use crate::ResizeError;
use crate::slots::MAX_RUN;

/// Frames set aside for [`Buffer`](crate::Buffer)s, so that I/O never waits for an eviction.
pub(crate) const BOUNCE_FRAMES: usize = 24;
/// The most pages that one instruction needs at once, page tables included.
const PAGES_PER_INSTRUCTION: usize = 64;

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
    /// The most pages evicted, or read ahead, at once.
    pub(crate) batch: usize,
    /// The evictor starts when fewer frames than this are free, and stops at twice as many.
    pub(crate) low: usize,
    /// This many of the latest faults are never evicted, so every instruction gets to finish.
    pub(crate) guarded: usize,
    /// The most pages that the policy may call hot.
    pub(crate) hot: usize,
}

impl Budget {
    pub(crate) fn new(pages: usize, threads: usize, total: usize) -> Result<Self, ResizeError> {
        let min = min_clear_pages(threads);
        if pages < min {
            return Err(ResizeError::TooSmall { pages, min });
        }
        let frames = pages - BOUNCE_FRAMES;
        let batch = (pages / 32).clamp(8, MAX_RUN);
        let guarded = min / 2;
        Ok(Self {
            pages,
            frames,
            batch,
            low: if frames >= total { 0 } else { batch },
            guarded,
            // Two batches stay free, and two stay cold so that read-ahead lives to be used.
            hot: frames - guarded - 4 * batch,
        })
    }

    /// The faults between two samples of hits, in a memory of `total` pages. A sample costs a soft
    /// fault for each page in use, and a walk of the whole page table.
    pub(crate) fn sample_interval(&self, total: usize) -> usize {
        (self.pages / 4).max(total / 2048)
    }

    pub(crate) fn high(&self) -> usize {
        2 * self.low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_allowed_size_leaves_each_thread_its_pages() {
        for threads in 1..=32 {
            let min = 128 * threads;
            assert!(Budget::new(min - 1, threads, 1 << 20).is_err());
            for pages in (min..min + 4096).chain([usize::MAX]) {
                let budget = Budget::new(pages, threads, 1 << 20).unwrap();
                assert_eq!(budget.guarded, 64 * threads);
                let others = BOUNCE_FRAMES + budget.high() + budget.batch + budget.hot;
                assert!(budget.guarded + others <= pages, "{budget:?}");
            }
        }
    }
}
