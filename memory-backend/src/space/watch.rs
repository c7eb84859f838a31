//! Records which pages a program uses, for [`Advice`](crate::Advice) on the size of Clear.
//!
//! Nothing shows a program's hits. So while it is watched it gets only the smallest Clear and no
//! guesses, and its faults are the trace. That exposes less, never more.

use std::time::{Duration, Instant};

use super::pager::Space;
use super::recording::{LONGEST_TRACE, Recording, Watch};
use crate::policy::advice::{Mark, Setting, Study, Watched};
use crate::policy::budget::{BOUNCE_FRAMES, SLOWEST_PACE};
use crate::{AdviceError, Fatal, Forecast, Policy, Seen, min_clear_pages};

/// What a replay allocates for each page, and more.
const BYTES_PER_PAGE: usize = 32;

impl Space {
    /// Starts to record, for at most `period`. The program is far slower meanwhile.
    pub fn start_watching(&mut self, period: Duration) -> Result<Result<(), AdviceError>, Fatal> {
        let mut trace = Vec::new();
        if self.is_locked() {
            return Ok(Err(crate::ActionError::Locked.into()));
        } else if trace.try_reserve_exact(LONGEST_TRACE).is_err() {
            return Ok(Err(crate::ActionError::NoMemory.into()));
        }
        self.seal()?;
        self.watch = Watch::Recording(Recording {
            trace,
            start: Instant::now(),
            period,
            nanoseconds: self.stats.fault_nanoseconds,
            middle: None,
        });
        Ok(Ok(()))
    }

    /// Whether it is recording.
    pub fn is_watching(&self) -> bool {
        matches!(self.watch, Watch::Recording(_))
    }

    /// Ends the recording, if it has not ended, and says what it holds.
    pub fn stop_watching(&mut self) -> Option<Seen> {
        self.watch = match std::mem::take(&mut self.watch) {
            Watch::Recording(recording) => {
                self.study(recording).map_or(Watch::None, Watch::Recorded)
            }
            ended => ended,
        };
        match &self.watch {
            Watch::Recorded(study) => Some(study.seen),
            _ => None,
        }
    }

    /// What a Clear of `pages` would have cost the recorded work.
    pub fn forecast(&self, pages: usize) -> Option<Forecast> {
        match &self.watch {
            Watch::Recorded(study) if self.has_memory_to_study() => study.forecast(pages),
            _ => None,
        }
    }

    /// Frees the recording.
    pub fn forget_watch(&mut self) {
        self.watch = Watch::None;
    }

    /// Serves a fault while recording. Returns false, and does nothing, at any other time.
    pub(super) fn record_fault(&mut self, page: usize) -> Result<bool, Fatal> {
        let Watch::Recording(recording) = &mut self.watch else {
            return Ok(false);
        };
        if recording.is_past(1) {
            self.stop_watching();
            return Ok(false);
        } else if recording.middle.is_none() && recording.is_past(2) {
            recording.middle = Some(recording.mark());
        }
        recording
            .trace
            .extend(u32::try_from(self.pages.index(page)));
        self.bring_in(page..page + 1, true).map(|()| true)
    }

    pub(super) fn keep_small_while_watching(&mut self) -> Result<(), Fatal> {
        let most = min_clear_pages(1) - BOUNCE_FRAMES + self.kept.0.len();
        while self.is_watching() && self.pages.resident() > most && self.evict(SLOWEST_PACE)? > 0 {}
        Ok(())
    }

    /// The program may have lowered the limit that its pager shares.
    fn has_memory_to_study(&self) -> bool {
        let bytes = BYTES_PER_PAGE * self.pages.table.indices();
        std::hint::black_box(&mut Vec::<u8>::new())
            .try_reserve(bytes)
            .is_ok()
    }

    fn study(&self, recording: Recording) -> Option<Study> {
        self.has_memory_to_study().then_some(())?;
        let mut end = recording.mark();
        end.elapsed = end.elapsed.min(recording.period);
        let half = end.elapsed / 2;
        let middle = recording.middle.filter(|it| it.elapsed < end.elapsed);
        let seconds = (self.stats.fault_nanoseconds - recording.nanoseconds) as f64 / 1e9;
        let setting = Setting {
            policy: Policy::Adaptive,
            is_a_process: true,
            total_pages: self.pages.table.indices(),
            threads: 1,
            opening: Some(seconds / end.faults.max(1) as f64),
        };
        let watched = Watched {
            trace: recording.trace,
            middle: middle.unwrap_or(Mark {
                elapsed: half,
                ..end
            }),
            end,
        };
        Study::new(watched, setting)
    }
}
