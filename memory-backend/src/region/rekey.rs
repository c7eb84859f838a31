//! Replaces section keys while the memory is in use, through one bounce frame.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::gate::IfLocked;
use super::steps::Steps;
use crate::crypt::cipher::Crypt;
use crate::memory::bounce::{BounceReserve, Loan};
use crate::{AccessError, Fatal, Protection, Stats};

pub(super) struct Rekeyer {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    bounce: Arc<BounceReserve>,
    rekeys: AtomicU64,
}

impl Rekeyer {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        bounce: Arc<BounceReserve>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            bounce,
            rekeys: AtomicU64::new(0),
        }
    }

    pub(super) fn rekey_all(&self) -> Result<(), AccessError> {
        let mut sections = 0..self.crypt.keys.sections();
        sections.try_for_each(|section| self.rekey(section, self.bounce.borrow(1)?))
    }

    /// Goes on from the section `cursor`, for about `allowance`.
    pub(super) fn rekey_worn(
        &self,
        protection: &Protection,
        cursor: &mut usize,
        allowance: Duration,
    ) -> Result<(), AccessError> {
        let (keys, mut spent) = (&self.crypt.keys, Duration::ZERO);
        for _ in 0..keys.sections() {
            if keys.is_worn(*cursor, protection) {
                // Stuck I/O may hold every bounce frame, and must not hold up the other work.
                let Some(scratch) = self.bounce.try_borrow(1).filter(|_| spent < allowance) else {
                    break;
                };
                let start = Instant::now();
                self.rekey(*cursor, scratch)?;
                spent += start.elapsed();
            }
            *cursor = (*cursor + 1) % keys.sections();
        }
        Ok(())
    }

    /// Seals the inherited pages of a section under the memory's own key.
    pub(super) fn adopt(&self, section: usize) -> Result<(), AccessError> {
        if self.crypt.keys.inherits_in(section) {
            let adopt = |scratch: &mut [u8]| self.crypt.adopt(&self.clear.pages, section, scratch);
            self.with_scratch(self.bounce.borrow(1)?, adopt)?;
        }
        Ok(())
    }

    fn rekey(&self, section: usize, scratch: Loan<'_>) -> Result<(), AccessError> {
        let rekey = |scratch: &mut [u8]| self.crypt.rekey(&self.clear.pages, section, scratch);
        let had_a_key = self.with_scratch(scratch, rekey)?;
        self.rekeys.fetch_add(had_a_key.into(), Relaxed);
        Ok(())
    }

    fn with_scratch(
        &self,
        mut scratch: Loan<'_>,
        work: impl FnOnce(&mut [u8]) -> Result<bool, Fatal>,
    ) -> Result<bool, AccessError> {
        self.steps.run(IfLocked::Fail, |_| {
            self.clear.pool.bounce_lent(1);
            let outcome = work(&mut scratch);
            drop(scratch);
            self.clear.pool.bounce_returned(1);
            outcome
        })
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.rekeys = self.rekeys.load(Relaxed);
    }
}
