//! A fault: plan, take frames from the pool, open pages into them, and map them.
//!
//! Pagers share one userfaultfd, so the faults of different vCPUs are served in parallel. After a
//! lone fault a pager evicts by itself, and for a run it wakes the evictor. Guesses are mapped
//! before the page that faulted, or the woken vCPU would fault on them. A fault allocates nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::{Gated, IfLocked};
use super::pool::Frames;
use super::publisher::Publisher;
use super::steps::Steps;
use super::trace::Trace;
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Page, Public, Unmapped};
use crate::policy::Run;
use crate::sys::registers::InUse;
use crate::sys::spin::Spinner;
use crate::sys::uffd::Uffd;
use crate::{AccessError, Fatal, PAGE_SIZE, Policy, Stats};

/// The most public pages that one fault brings in. They pass through its stack.
const LONGEST_COPY: usize = 8;

pub(super) struct Pager {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    evictor: Arc<Evictor>,
    publisher: Arc<Publisher>,
    trace: Arc<Trace>,
    fault_nanoseconds: AtomicU64,
    /// The pages and the time of the runs that needed the cipher.
    opened: AtomicU64,
    opening_nanoseconds: AtomicU64,
}

impl Pager {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        evictor: Arc<Evictor>,
        publisher: Arc<Publisher>,
        trace: Arc<Trace>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            evictor,
            publisher,
            trace,
            fault_nanoseconds: AtomicU64::new(0),
            opened: AtomicU64::new(0),
            opening_nanoseconds: AtomicU64::new(0),
        }
    }

    /// The body of a pager thread. It tells `answered` how long each fault took.
    pub(super) fn run(&self, uffd: &Uffd, answered: impl Fn(Duration)) {
        let mut spinner = Spinner::default();
        loop {
            let next = spinner.find(|| uffd.read_fault()).transpose();
            match next.map_or_else(|| uffd.next_fault(), |found| found.map(Some)) {
                // After a wipe the fault stays unanswered, and its thread waits for ever.
                Ok(Some(address)) => {
                    let start = Instant::now();
                    if self.answer(address).is_ok() {
                        answered(start.elapsed());
                    }
                }
                Ok(None) => return,
                Err(error) => {
                    let fatal = Fatal::during("read the next fault")(error);
                    self.steps.wiper.die(fatal)
                }
            }
        }
    }

    /// Serves one fault, and then frees frames for the next.
    pub(super) fn answer(&self, address: usize) -> Result<(), AccessError> {
        let attempt = |gated: Gated<'_>| {
            let (start, served) = (Instant::now(), self.serve(gated, address));
            add_time(&self.fault_nanoseconds, start);
            served
        };
        while !self.steps.run(IfLocked::Wait, attempt)? {}
        self.evictor.top_up();
        Ok(())
    }

    /// Brings in a page that nobody waits for yet, unless it is busy. The baselines never do.
    pub(super) fn guess(&self, number: usize) -> Result<(), AccessError> {
        let run = Run {
            pages: number..number + 1,
            is_awaited: false,
        };
        self.steps.run(IfLocked::Fail, |gated| {
            match self.clear.pages.try_lock(number).and_then(Page::unmapped) {
                Some(page) if self.clear.policy() == Policy::Adaptive => {
                    (self.bring_in(gated, &run, &mut Batch::from_iter([page]))).map(drop)
                }
                _ => Ok(()),
            }
        })
    }

    /// Returns false if it had to make way for a lock or the like.
    fn serve(&self, gated: Gated<'_>, address: usize) -> Result<bool, Fatal> {
        let Clear { pages, pool, .. } = &*self.clear;
        let first = pool.mapping().page_at(address);
        let first = first.ok_or(Fatal::StrayFault(address))?;
        let (plan, page) = match pages.lock(first) {
            // Another thread's fault, or a read-ahead, got there first.
            Page::Mapped(page) => return pool.map_again(gated, &page).map(|()| true),
            Page::Unmapped(page) => (self.clear.plan(first), page),
            // It is a write, or a read from before the page was mapped, to which this does no harm.
            Page::Public(page) => {
                let len = self.clear.plan(first).run.min(LONGEST_COPY);
                let lock = |number| pages.try_lock(number)?.public();
                let ahead = (first + 1..first + len).map_while(lock);
                return self.copy_in(gated, std::iter::once(page).chain(ahead).collect());
            }
        };

        let (mut awaited, mut is_served) = (Some(page), false);
        for run in plan.runs(first, |_| true) {
            // A run ends at the first page that is busy or in Clear.
            let lock = |number| match awaited.take_if(|_| number == first) {
                None => pages.try_lock(number)?.unmapped(),
                own => own,
            };
            let mut locked: Batch<_> = run.pages.clone().map_while(lock).collect();
            is_served = !locked.is_empty() && self.bring_in(gated, &run, &mut locked)?;
        }
        Ok(is_served)
    }

    /// Brings in the first of `pages`, and as many more as frames come in one piece. Returns false
    /// if it had to make way.
    fn bring_in<'a>(
        &'a self,
        gated: Gated<'a>,
        run: &Run,
        pages: &mut Batch<Unmapped<'a>>,
    ) -> Result<bool, Fatal> {
        let (start, needs_cipher) = (Instant::now(), pages.iter().any(Unmapped::is_sealed));
        let must_make_way = || self.steps.gate.is_barred();
        let Some(mut frames) = self.evictor.make_room(gated, pages, must_make_way)? else {
            return Ok(false);
        };
        let (first, count) = (run.pages.start, frames.len());
        if needs_cipher {
            self.open(&mut frames)?;
        }
        self.clear.admit(first..first + count, run.is_awaited);
        if run.is_awaited {
            self.trace.record(first);
        }
        frames.map(&self.crypt)?;
        if needs_cipher {
            self.opened.fetch_add(count as u64, Relaxed);
            add_time(&self.opening_nanoseconds, start);
        }
        Ok(true)
    }

    /// The same for a `run` of public pages. To seal and open them would often make and destroy a key.
    // Inlined, its copy would add to the stack of every fault.
    #[inline(never)]
    fn copy_in<'a>(&'a self, gated: Gated<'a>, run: Batch<Public<'a>>) -> Result<bool, Fatal> {
        let (first, _registers) = (run[0].number(), InUse::briefly());
        let mut copy = [[0; PAGE_SIZE]; LONGEST_COPY];
        let mut pages = self.publisher.withdraw(gated, run, &mut |page, frame| {
            copy[page.number() - first].copy_from_slice(frame);
            Ok(())
        })?;
        let must_make_way = || self.steps.gate.is_barred();
        let mut frames = self.evictor.make_room(gated, &mut pages, must_make_way)?;
        if let Some(frames) = &mut frames {
            frames.for_each(|page, frame| {
                frame.copy_from_slice(&copy[page.number() - first]);
                Ok(())
            })?;
        }
        for mut page in pages {
            let bytes = &mut copy[page.number() - first];
            self.crypt
                .with_cipher(|cipher| cipher.seal(&mut page, bytes))?;
        }
        // A lock or a wipe must leave nothing of a kernel's patched code.
        copy.fill([0; PAGE_SIZE]);
        std::hint::black_box(&copy);
        let Some(frames) = frames else {
            return Ok(false);
        };
        self.clear.admit(first..first + frames.len(), true);
        self.trace.record(first);
        frames.map(&self.crypt).map(|()| true)
    }

    /// Frames come zeroed, so a zero page needs nothing.
    fn open(&self, frames: &mut Frames<'_>) -> Result<(), Fatal> {
        self.crypt.with_cipher(|cipher| {
            frames.for_each(|page, frame| match page.is_sealed() {
                true => cipher.open(page, frame),
                false => Ok(()),
            })
        })
    }

    /// The seconds that it has taken to open and map a page, if it ever has.
    pub(super) fn opening_time(&self) -> Option<f64> {
        let pages = self.opened.load(Relaxed);
        let seconds = self.opening_nanoseconds.load(Relaxed) as f64 / 1e9;
        (pages > 0).then(|| seconds / pages as f64)
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.fault_nanoseconds = self.fault_nanoseconds.load(Relaxed);
    }
}

fn add_time(nanoseconds: &AtomicU64, since: Instant) {
    nanoseconds.fetch_add(since.elapsed().as_nanos().try_into().unwrap_or(0), Relaxed);
}
