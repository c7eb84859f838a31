//! Lets a lock, a wipe or a count of frames wait until no thread is moving frames or using keys.
//!
//! ```text
//!   Open <--> Held <--> Locked        any --> Shut
//! ```
//!
//! Passing the open gate excludes nobody and costs two atomic operations.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::AccessError;
use crate::sys::sync::{AtomicBool, AtomicUsize, Condvar, Mutex, wait_until};

/// Proof that this thread is inside the gate. The pool moves no frame without it, and no frame
/// outlives it.
#[derive(Clone, Copy)]
pub struct Gated<'pass>(PhantomData<*const &'pass ()>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mode {
    #[default]
    Open,
    /// One thread has the memory to itself, for a moment.
    Held,
    Locked,
    Shut,
}

/// What a thread does at a locked gate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfLocked {
    Wait,
    Fail,
}

#[derive(Default)]
pub(super) struct Gate {
    inside: AtomicUsize,
    /// The mode is not `Open`.
    is_barred: AtomicBool,
    is_shut: AtomicBool,
    mode: Mutex<Mode>,
    changed: Condvar,
}

/// Counts its holder as inside.
pub(super) struct Pass<'gate>(&'gate AtomicUsize);

impl<'gate> Pass<'gate> {
    fn new(count: &'gate AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }

    pub(super) fn gated(&self) -> Gated<'_> {
        Gated(PhantomData)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Keeps everyone else out.
pub(super) struct Hold<'gate> {
    gate: &'gate Gate,
    /// The mode before the hold and, unless it is changed, after it.
    pub(super) mode: Mode,
    pass: Pass<'gate>,
}

impl Hold<'_> {
    pub(super) fn gated(&self) -> Gated<'_> {
        self.pass.gated()
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.gate.set(&mut self.gate.mode.lock(), self.mode);
    }
}

impl Gate {
    /// Waits out any hold.
    pub(super) fn enter(&self, if_locked: IfLocked) -> Result<Pass<'_>, AccessError> {
        loop {
            let pass = Pass::new(&self.inside);
            if !self.is_barred() {
                return Ok(pass);
            }
            drop(pass);
            let mut mode = self.mode.lock();
            match *mode {
                Mode::Open => {}
                Mode::Shut => return Err(AccessError::Wiped),
                Mode::Locked if if_locked == IfLocked::Fail => return Err(AccessError::Locked),
                Mode::Held | Mode::Locked => self.changed.wait(&mut mode),
            }
        }
    }

    /// Waits for those inside, unless the gate is shut.
    pub(super) fn hold(&self) -> Hold<'_> {
        let mut mode = self.mode.lock();
        self.changed
            .wait_while(&mut mode, |mode| *mode == Mode::Held);
        let mut hold = Hold {
            gate: self,
            mode: *mode,
            pass: Pass::new(&self.inside),
        };
        self.set(&mut mode, Mode::Held);
        drop(mode);
        wait_until(Duration::MAX, || {
            self.inside.load(SeqCst) == 1 || self.is_shut()
        });
        if self.is_shut() {
            hold.mode = Mode::Shut;
        }
        hold
    }

    /// Keeps everyone out for good. Returns whether those inside left within `patience`.
    pub(super) fn shut(&self, patience: Duration) -> bool {
        self.set(&mut self.mode.lock(), Mode::Shut);
        wait_until(patience, || self.inside.load(SeqCst) == 0)
    }

    /// Sleeps for `period`, unless the gate is shut first. Returns whether it is still not shut.
    pub(super) fn sleep(&self, period: Duration) -> bool {
        let is_in_use = |mode: &mut Mode| *mode != Mode::Shut;
        self.changed
            .wait_while_for(&mut self.mode.lock(), is_in_use, period);
        !self.is_shut()
    }

    /// Whether those inside should finish and leave.
    pub(super) fn is_barred(&self) -> bool {
        self.is_barred.load(SeqCst)
    }

    pub(super) fn is_shut(&self) -> bool {
        self.is_shut.load(SeqCst)
    }

    fn set(&self, mode: &mut Mode, new: Mode) {
        if *mode != Mode::Shut {
            *mode = new;
            self.is_barred.store(new != Mode::Open, SeqCst);
            self.is_shut.store(new == Mode::Shut, SeqCst);
            self.changed.notify_all();
        }
    }
}
