//! Destroys the keys and Clear, on request or on a fatal error.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use crate::Fatal;
use crate::region::engine::Engine;
use crate::sys::exit_now;

/// How long a wipe waits for threads that may be stuck on a disk or a TPM, or by a fatal error.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long the report of a fatal error may take.
const LAST_WORDS: Duration = Duration::from_secs(10);

impl Engine {
    /// Returns whether every thread had left first.
    pub(crate) fn wipe(&self) -> bool {
        let is_still = self.gate.shut(PATIENCE);
        let one_at_a_time = self.wiping.lock();
        let result = self.destroy(is_still);
        drop(one_at_a_time);
        if let Err(error) = result {
            self.die(Fatal::during("wipe Clear")(error));
        }
        is_still
    }

    /// Fails closed. The userfaultfd stays open to the end, so nobody is handed a zero page.
    pub(crate) fn die(&self, fatal: Fatal) -> ! {
        // Never released: a second thread with the same news waits here for the exit.
        let _last_wipe = self.wiping.lock();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            self.gate.shut(PATIENCE);
            // The error in hand is the one to report.
            let _ = self.destroy(false);
        }));
        if self.news.send(Some(fatal)).is_ok() {
            std::thread::sleep(LAST_WORDS);
        }
        exit_now(1)
    }

    /// The body of the thread that ends the process for [`Self::die`], whose own thread may be in
    /// a sandbox.
    pub(crate) fn report_death(&self, news: &Receiver<Option<Fatal>>, on_fatal: &dyn Fn(&Fatal)) {
        if let Ok(Some(fatal)) = news.recv() {
            self.crypt.arena.remove_file();
            let _ = catch_unwind(AssertUnwindSafe(|| on_fatal(&fatal)));
            exit_now(1);
        }
    }

    /// With sound tables, the time does not grow with the memory's size. Otherwise it asks the
    /// kernel where the frames are.
    fn destroy(&self, tables_are_sound: bool) -> io::Result<()> {
        self.crypt.keys.destroy();
        let mover = &self.pool.mover;
        let wiped = if tables_are_sound {
            let policy = &mut self.policy.lock().lists;
            let clear = policy.pages();
            clear.iter().for_each(|&page| policy.remove(page));
            mover.wipe(&clear)
        } else {
            mover.sweep()
        };
        self.pool.close();
        // A lock that has them just now is only waiting for buffers, and drops them itself.
        drop(self.parcels.try_lock().map(|mut parcels| parcels.take()));
        self.crypt.pages.store(0, Relaxed);
        self.counters.parked.store(0, Relaxed);
        self.bounce.recall();
        wiped
    }
}
