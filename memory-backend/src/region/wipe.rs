//! Destroys the keys and Clear, on request or on a fatal error.
//!
//! A wipe waits only so long for a thread that is stuck on a disk or a TPM. One that comes back later
//! wipes again, as it leaves the gate.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::clear::Clear;
use super::gate::Gate;
use crate::Fatal;
use crate::crypt::cipher::Crypt;
use crate::crypt::locked::Locked;
use crate::memory::bounce::{BounceReserve, Recall};
use crate::sys::sync::{AtomicBool, Mutex};
use crate::sys::{exit_now, registers};

/// How long a wipe waits for threads that may be stuck on a disk or a TPM, or by a fatal error.
const PATIENCE: Duration = Duration::from_secs(1);

/// Tells of a fatal error, after the wipe. The process ends when it returns, if not before.
pub(super) type Report = Box<dyn Fn(Fatal) + Send + Sync>;

/// All that holds plaintext or keys.
pub(super) struct Targets {
    pub(super) clear: Arc<Clear>,
    pub(super) crypt: Arc<Crypt>,
    pub(super) bounce: Arc<BounceReserve>,
    /// Whoever has held this empties it afterwards if the gate is shut, for a wipe does not wait.
    pub(super) locked: Arc<Mutex<Option<Locked>>>,
}

pub(super) struct Wiper {
    gate: Arc<Gate>,
    targets: Targets,
    report: Report,
    /// Held by the one wipe in progress.
    wiping: Mutex<()>,
    /// Held from a fatal error to the end of the process.
    dying: Mutex<()>,
    has_left_threads_behind: AtomicBool,
}

impl Wiper {
    pub(super) fn new(gate: Arc<Gate>, targets: Targets, report: Report) -> Self {
        Self {
            gate,
            targets,
            report,
            wiping: Mutex::default(),
            dying: Mutex::default(),
            has_left_threads_behind: false.into(),
        }
    }

    /// Returns whether every thread had left first, and has overwritten its saved registers.
    pub(super) fn wipe(&self) -> bool {
        let is_still = self.gate.shut(PATIENCE);
        if let Err(error) = self.destroy(is_still) {
            self.die(Fatal::during("wipe Clear")(error));
        }
        let has_reached_all = overwrite_registers(is_still);
        // The caller might end the process before a fatal error has been reported.
        drop(self.dying.lock());
        is_still && has_reached_all
    }

    /// Once this is true, any step that ends may have outlasted a wipe.
    pub(super) fn has_left_threads_behind(&self) -> bool {
        self.has_left_threads_behind.load(SeqCst)
    }

    pub(super) fn wipe_again(&self) {
        // The first wipe has met any error before, and reported it.
        let _ = self.destroy(self.gate.shut(Duration::ZERO));
        registers::overwrite_own();
    }

    /// For the process that outlives this one, whose threads may have died at any instruction.
    pub(super) fn wipe_after_death(&self) {
        self.targets.crypt.keys.destroy();
        self.targets.clear.pool.wipe_in_place();
        self.targets.bounce.wipe_after_death();
    }

    /// Fails closed. The userfaultfd stays open to the end, so nobody is handed a zero page.
    pub(super) fn die(&self, fatal: Fatal) -> ! {
        // A second thread with the same news waits here for the exit.
        let _dying = self.dying.lock();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let is_still = self.gate.shut(PATIENCE);
            // The error in hand is the one to report. It may have left the lists unsound.
            let _ = self.destroy(false);
            overwrite_registers(is_still);
        }));
        (self.report)(fatal);
        exit_now(1)
    }

    fn destroy(&self, is_still: bool) -> io::Result<()> {
        let Targets {
            clear,
            crypt,
            bounce,
            locked,
        } = &self.targets;
        if !is_still {
            self.has_left_threads_behind.store(true, SeqCst);
        }
        let _one_at_a_time = self.wiping.lock();
        crypt.keys.destroy();
        let wiped = match (is_still, self.has_left_threads_behind()) {
            (true, false) => clear.wipe_listed(),
            (true, true) => clear.pool.sweep().and_then(|()| clear.pool.wipe(&[])),
            (false, _) => clear.pool.sweep(),
        };
        drop(locked.try_lock().map(|mut locked| locked.take()));
        crypt.pages.store(0, Relaxed);
        bounce.recall(Recall::Wipe);
        wiped
    }
}

/// A thread that has been waited for in vain is not waited for as long again.
fn overwrite_registers(is_still: bool) -> bool {
    registers::overwrite_all(if is_still { PATIENCE } else { PATIENCE / 10 })
}
