//! Answers faults: takes frames from the pool, opens pages into them and maps them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::Fatal;
use crate::crypt::cipher::Cipher;
use crate::crypt::pages::{Batch, Page, State};
use crate::region::engine::Engine;
use crate::region::gate::IfLocked;
use crate::region::pool::Frames;

impl Engine {
    /// The body of a pager thread.
    pub(crate) fn serve_faults(&self) {
        loop {
            match self.uffd.next_fault() {
                // After a wipe the fault stays unanswered, and its thread waits for ever.
                Ok(Some(address)) => {
                    while self.step(IfLocked::Wait, || self.timed(address)) == Ok(false) {}
                    self.top_up();
                }
                Ok(None) => return,
                Err(error) => self.die(Fatal::during("read the next fault")(error)),
            }
        }
    }

    fn timed(&self, address: usize) -> Result<bool, Fatal> {
        let (start, served) = (Instant::now(), self.serve(address));
        add_time(&self.counters.fault_nanoseconds, start);
        served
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

        let mut policy = self.policy.lock();
        let (mut plan, pace) = (policy.plan(first), policy.lists.budget.pace);
        drop(policy);
        self.pool.set_pace(pace);
        let outside_clear =
            |number| (self.pages.try_lock(number)).filter(|p| p.state != State::Clear);
        let ahead = (first + 1..first + plan.run).map_while(outside_clear);
        let mut own: Batch<'_> = std::iter::once(page).chain(ahead).collect();
        plan.successors.sort_unstable();
        let mut guesses: Batch<'_> = plan
            .successors
            .into_iter()
            .filter_map(outside_clear)
            .collect();

        let is_sealed = |page: &Page<'_>| page.state == State::Crypt;
        let needs_cipher = own.iter().chain(&guesses).any(is_sealed);
        // The fault's own run comes last: once awake, its thread would fault on the guesses.
        let mut bring_all = |mut cipher: Option<&mut Cipher<'_>>| {
            for run in guesses.chunk_by_mut(|page, next| page.number() + 1 == next.number()) {
                self.bring_in(run, false, cipher.as_deref_mut())?;
            }
            self.bring_in(&mut own, true, cipher)
        };
        if needs_cipher {
            let start = Instant::now();
            let served = self.crypt.with_cipher(|cipher| bring_all(Some(cipher)));
            let opened = (own.iter().chain(&guesses)).filter(|page| page.state == State::Clear);
            (self.counters.opened).fetch_add(opened.count() as u64, Relaxed);
            add_time(&self.counters.opening_nanoseconds, start);
            served
        } else {
            bring_all(None)
        }
    }

    /// Brings in the start of a `run` of pages, as far as frames come in one piece. Frames come
    /// zeroed, so zero pages need no `cipher`. Returns false if it had to make way.
    fn bring_in(
        &self,
        run: &mut [Page<'_>],
        is_awaited: bool,
        mut cipher: Option<&mut Cipher<'_>>,
    ) -> Result<bool, Fatal> {
        let first = run[0].number();
        let Some(mut frames) = self.take_frames(first, run.len(), || self.gate.is_barred())? else {
            return Ok(false);
        };
        for (page, frame) in run.iter_mut().zip(frames.iter_mut()) {
            if page.state == State::Crypt {
                let cipher = cipher.as_mut().ok_or(Fatal::Crypto("find a key"))?;
                cipher.open(page, frame)?;
            }
            self.crypt.leave(page, State::Clear);
        }
        self.record(first..first + frames.len(), is_awaited);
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
            if self.evict_batch(want.max(self.pool.usage().budget.pace))? == 0 {
                self.pool.wait_for_frames();
            }
        }
        Ok(None)
    }

    fn record(&self, mut pages: Range<usize>, is_awaited: bool) {
        let fault = is_awaited.then(|| pages.next()).flatten();
        let mut policy = self.policy.lock();
        fault.iter().for_each(|&page| policy.lists.faulted(page));
        pages.clone().for_each(|page| policy.lists.prefetched(page));
        drop(policy);
        (self.counters.prefetched).fetch_add(pages.len() as u64, Relaxed);
        if let Some(page) = fault {
            self.counters.faults.fetch_add(1, Relaxed);
            self.trace.iter().for_each(|trace| trace.record(page));
        }
    }
}

fn add_time(nanoseconds: &AtomicU64, since: Instant) {
    nanoseconds.fetch_add(since.elapsed().as_nanos().try_into().unwrap_or(0), Relaxed);
}
