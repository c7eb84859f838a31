//! Shows how far a long job has come.

use std::io::{IsTerminal, Write, stderr};

/// On a terminal it rewrites one line. Elsewhere it prints a line for each quarter.
pub struct Progress {
    job: &'static str,
    is_terminal: bool,
    shown: u64,
}

impl Progress {
    pub fn of(job: &'static str) -> Self {
        Self {
            job,
            is_terminal: stderr().is_terminal(),
            shown: 0,
        }
    }

    pub fn show(&mut self, done: u64, all: u64) {
        let step = if self.is_terminal { 1 } else { 25 };
        let percent = (done / all.div_ceil(100).max(1)).min(99);
        let percent = if done == all { 100 } else { percent };
        if percent / step > self.shown / step {
            self.shown = percent;
            let (job, mib) = (self.job, all.div_ceil(1 << 20));
            let end = if self.is_terminal && done < all {
                '\r'
            } else {
                '\n'
            };
            // Progress that nobody can see is no reason to stop.
            let _ = write!(stderr(), "{job}: {percent}% of {mib} MiB{end}");
        }
    }
}
