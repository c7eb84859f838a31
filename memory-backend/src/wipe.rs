//! Destroys the keys and Clear, on request or on a fatal error.
//!
//! A wipe asks the kernel where the frames are, so it works whatever state a panic left the
//! tables in.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::Fatal;
use crate::engine::Engine;
use crate::gate::wait_until;
use crate::pool::DRAIN_SLOT;
use crate::sys::exit_now;

/// How long a fatal error waits for threads that may be stuck because of it.
const PATIENCE: Duration = Duration::from_secs(1);

impl Engine {
    pub(crate) fn wipe(&self) {
        self.gate.shut(Duration::MAX);
        let one_at_a_time = self.wiping.lock();
        let result = self.destroy();
        drop(one_at_a_time);
        if let Err(error) = result {
            self.die(&Fatal::during("wipe Clear")(error));
        }
    }

    /// Fails closed. The userfaultfd stays open to the end, so nobody is handed a zero page.
    pub(crate) fn die(&self, fatal: &Fatal) -> ! {
        // Never released: a second thread with the same news waits here for the exit.
        let _last_wipe = self.wiping.lock();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            self.gate.shut(PATIENCE);
            // The error in hand is the one to report.
            let _ = self.destroy();
            // A buffer that is being written to a disk should get there unchanged.
            wait_until(PATIENCE, || self.bounce.is_idle());
            self.bounce.frames.wipe(self.bounce.frames.all());
            (self.on_fatal)(fatal);
        }));
        exit_now(1)
    }

    fn destroy(&self) -> io::Result<()> {
        let vault = &self.crypt.keys.vault;
        vault.wipe(vault.all());

        let slots = &self.pool.slots;
        slots.for_each_present(|slot| slots.wipe(slot..slot + 1))?;
        slots.release(slots.all())?;
        self.mapping.for_each_present(|page| {
            // Unmap first, so that a running guest stops instead of computing on zeros.
            let (page, drain) = (page..page + 1, DRAIN_SLOT..DRAIN_SLOT + 1);
            let source = (&self.mapping, page.clone());
            if self.uffd.move_frames(source, (slots, DRAIN_SLOT)).is_ok() {
                slots.wipe(drain.clone());
                // If this fails so does the next move, and that page is wiped in place.
                let _ = slots.release(drain);
            } else {
                self.mapping.wipe(page);
            }
        })?;

        self.pool.close();
        self.crypt.pages.store(0, Relaxed);
        let arena = &self.crypt.arena.ciphertext;
        arena.release(arena.all())
    }
}
