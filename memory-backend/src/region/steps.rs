//! Runs the work that moves frames or uses keys: inside the gate, and failing closed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::gate::{Gate, Gated, IfLocked, Mode};
use super::wipe::Wiper;
use crate::{AccessError, ActionError, Fatal};

/// The only source of a [`Gated`]. If the work fails or panics, the memory is wiped and the process
/// ends.
#[derive(Clone)]
pub(super) struct Steps {
    pub(super) gate: Arc<Gate>,
    pub(super) wiper: Arc<Wiper>,
}

impl Steps {
    /// Runs one step, beside those of other threads.
    pub(super) fn run<T>(
        &self,
        if_locked: IfLocked,
        work: impl FnOnce(Gated<'_>) -> Result<T, Fatal>,
    ) -> Result<T, AccessError> {
        let pass = self.gate.enter(if_locked)?;
        self.or_die(pass, |pass| work(pass.gated()))
    }

    /// Runs a step with every other thread kept out, and takes the gate `from` one mode `to`
    /// another. The step returns `None` if pinned pages defeat it, which leaves the mode as it was.
    pub(super) fn run_alone<T>(
        &self,
        from: Mode,
        to: Mode,
        work: impl FnOnce(Gated<'_>) -> Result<Option<T>, Fatal>,
    ) -> Result<T, ActionError> {
        let hold = self.gate.hold();
        match hold.mode {
            mode if mode == from => {}
            Mode::Shut => return Err(ActionError::Wiped),
            Mode::Locked => return Err(ActionError::Locked),
            _ => return Err(ActionError::NotLocked),
        }
        let outcome = self.or_die(hold, |hold| {
            // After a failure nobody may come in before the wipe.
            hold.mode = Mode::Locked;
            let outcome = work(hold.gated())?;
            hold.mode = if outcome.is_some() { to } else { from };
            Ok(outcome)
        })?;
        match outcome {
            _ if self.gate.is_shut() => Err(ActionError::Wiped),
            outcome => outcome.ok_or(ActionError::Pinned),
        }
    }

    /// Gives up `pass` before it dies, since a wipe waits for those inside the gate.
    fn or_die<P, T>(
        &self,
        mut pass: P,
        work: impl FnOnce(&mut P) -> Result<T, Fatal>,
    ) -> Result<T, AccessError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut pass)));
        drop(pass);
        if self.wiper.has_left_threads_behind() {
            // This may be one, and have made a key or a page since.
            self.wiper.wipe_again();
            return Err(AccessError::Wiped);
        }
        match outcome.unwrap_or(Err(Fatal::Panic)) {
            Ok(value) => Ok(value),
            Err(_) if self.gate.is_shut() => Err(AccessError::Wiped),
            Err(fatal) => self.wiper.die(fatal),
        }
    }
}
