//! Answers faults: takes frames from the pool, opens pages into them and maps them.

use std::sync::atomic::Ordering::Relaxed;

use crate::Fatal;
use crate::engine::Engine;
use crate::gate::IfLocked;
use crate::pages::{Batch, State};
use crate::pool::Frames;

impl Engine {
    /// The body of a pager thread.
    pub(crate) fn serve_faults(&self) {
        loop {
            match self.uffd.next_fault() {
                // After a wipe the fault stays unanswered, and its thread waits for ever.
                Ok(Some(address)) => {
                    while self.step(IfLocked::Wait, || self.serve(address)) == Ok(false) {}
                }
                Ok(None) => return,
                Err(error) => self.die(Fatal::during("read the next fault")(error)),
            }
        }
    }

    /// Returns false if it had to make way for a lock or the like.
    fn serve(&self, address: usize) -> Result<bool, Fatal> {
        #[cfg(feature = "test-hooks")]
        assert!(!self.panic_on_fault.load(Relaxed), "a test asked for this");

        let mover = &self.pool.mover;
        let first = (mover.mapping().page_at(address)).ok_or(Fatal::StrayFault(address))?;
        let page = self.pages.lock(first);
        if page.state == State::Clear {
            // Another thread's fault, or a read-ahead, got there first.
            let woken = mover.map_again(first).map(|()| true);
            return woken.map_err(Fatal::during("wake a thread"));
        }

        let max = self.pool.usage().budget.batch;
        let window = self.read_ahead.lock().window(first, max);
        let ahead = (first + 1..first + window)
            .map_while(|next| self.pages.try_lock(next))
            .take_while(|page| page.state != State::Clear);
        let mut batch: Batch<'_> = std::iter::once(page).chain(ahead).collect();
        let Some(mut frames) = self.take_frames(first, batch.len(), || self.gate.is_barred())?
        else {
            return Ok(false);
        };
        batch.truncate(frames.len());

        // Frames come zeroed, which is all that a zero page needs.
        if batch.iter().any(|page| page.state == State::Crypt) {
            self.crypt.with_cipher(|cipher| {
                (batch.iter().zip(frames.iter_mut()))
                    .filter(|(page, _)| page.state == State::Crypt)
                    .try_for_each(|(page, frame)| cipher.open(page, frame))
            })?;
        }
        for page in &mut batch {
            self.crypt.leave(page, State::Clear);
        }
        self.record(first, batch.len());
        frames.map(first).map(|()| true)
    }

    /// Waits for up to `want` frames for the pages from `first` on, evicting here if the evictor
    /// has fallen behind. Returns `None` if it is time to `give_up`.
    pub(crate) fn take_frames(
        &self,
        first: usize,
        want: usize,
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Frames<'_>>, Fatal> {
        while !give_up() {
            if let Some(frames) = self.pool.take(first, want)? {
                return Ok(Some(frames));
            }
            if self.evict_batch()? == 0 {
                self.pool.wait_for_frames();
            }
        }
        Ok(None)
    }

    fn record(&self, first: usize, count: usize) {
        let mut policy = self.policy.lock();
        policy.faulted(first);
        (first + 1..first + count).for_each(|page| policy.prefetched(page));
        drop(policy);
        self.counters.faults.fetch_add(1, Relaxed);
        self.counters
            .prefetched
            .fetch_add(count as u64 - 1, Relaxed);
    }
}
