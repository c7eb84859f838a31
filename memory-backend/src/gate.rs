//! Lets a wipe or a count of frames wait until no thread is moving frames.
//!
//! Passing the gate excludes nobody and costs two atomic operations.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(crate) struct Gate {
    inside: AtomicUsize,
    holds: AtomicUsize,
    shut: AtomicBool,
}

/// Undoes one count when dropped.
pub(crate) struct Pass<'gate>(&'gate AtomicUsize);

impl<'gate> Pass<'gate> {
    fn new(count: &'gate AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Gate {
    /// Waits out any hold. Returns `None` once the gate is shut.
    pub(crate) fn enter(&self) -> Option<Pass<'_>> {
        loop {
            let pass = Pass::new(&self.inside);
            if self.is_shut() {
                return None;
            } else if self.holds.load(SeqCst) == 0 {
                return Some(pass);
            }
            drop(pass);
            sleep(POLL);
        }
    }

    /// Keeps everyone out until the result is dropped.
    pub(crate) fn hold(&self) -> Pass<'_> {
        let hold = Pass::new(&self.holds);
        wait_until(Duration::MAX, || self.is_empty());
        hold
    }

    /// Keeps everyone out for good, and waits up to `patience` for those inside.
    pub(crate) fn shut(&self, patience: Duration) {
        self.shut.store(true, SeqCst);
        wait_until(patience, || self.is_empty());
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.shut.load(SeqCst)
    }

    fn is_empty(&self) -> bool {
        self.inside.load(SeqCst) == 0
    }
}

pub(crate) fn wait_until(patience: Duration, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < patience {
        sleep(POLL);
    }
}
