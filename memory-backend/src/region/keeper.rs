//! The work that time brings: drops idle keys, replaces worn ones, and seals idle pages.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::crypt::pages::{Page, State};
use crate::memory::bounce::Loan;
use crate::policy::IDLE_SWEEPS;
use crate::region::engine::Engine;
use crate::region::gate::IfLocked;
use crate::region::trace::Trace;
use crate::units::MAX_RUN;
use crate::units::SECTION_PAGES;
use crate::{AccessError, Fatal};

/// Background rekeying takes at most one part in this many of the keeper's time.
const REKEY_SHARE: u32 = 10;

impl Engine {
    /// The body of the keeper thread.
    pub(crate) fn keep_house(&self) {
        let (protection, keys) = (&self.protection, &self.crypt.keys);
        let sweep_period = (protection.seal_idle_after).map(|idle| idle / IDLE_SWEEPS.into());
        let key_period = protection.drop_keys_after.min(protection.rekey_after) / 4;
        let tick = key_period.min(sweep_period.unwrap_or(Duration::MAX));
        let tick = tick.clamp(Duration::from_millis(5), Duration::from_secs(1));

        let (start, mut swept, mut cursor) = (Instant::now(), Instant::now(), 0);
        while self.gate.sleep(tick) {
            let now = start.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
            keys.clock.store(now, Relaxed);
            // Each fails only if the memory is locked or wiped, and then there is nothing to do.
            let _ = self.step(IfLocked::Fail, || {
                keys.drop_idle(protection.drop_keys_after);
                Ok(())
            });
            self.trace.iter().for_each(Trace::flush);
            let _ = self.rekey_worn(&mut cursor, tick / REKEY_SHARE);
            if sweep_period.is_some_and(|period| swept.elapsed() >= period) {
                swept = Instant::now();
                let _ = self.seal_idle();
            }
        }
    }

    fn seal_idle(&self) -> Result<(), AccessError> {
        self.step(IfLocked::Fail, || self.sample_recency(0))?;
        let idle = self.policy.lock().lists.sweep();
        for pages in idle.chunks(MAX_RUN) {
            self.step(IfLocked::Fail, || {
                self.evict_these(pages, |unmapped| unmapped.seal(&self.crypt))
            })?;
        }
        Ok(())
    }

    /// Goes on from the section `cursor`, for about `allowance`.
    fn rekey_worn(&self, cursor: &mut usize, allowance: Duration) -> Result<(), AccessError> {
        let (keys, mut spent) = (&self.crypt.keys, Duration::ZERO);
        for _ in 0..keys.sections() {
            if keys.is_worn(*cursor, &self.protection) {
                // Stuck I/O may hold every bounce frame, and must not hold up the other work.
                let Some(scratch) = self.bounce.try_borrow(1).filter(|_| spent < allowance) else {
                    break;
                };
                let start = Instant::now();
                self.rekey_section(*cursor, scratch)?;
                spent += start.elapsed();
            }
            *cursor = (*cursor + 1) % keys.sections();
        }
        Ok(())
    }

    pub(crate) fn rekey_all(&self) -> Result<(), AccessError> {
        (0..self.crypt.keys.sections())
            .try_for_each(|section| self.rekey_section(section, self.bounce.borrow(1)))
    }

    /// Seals the inherited pages of a section under the memory's own key.
    pub(crate) fn adopt(&self, section: usize) -> Result<(), AccessError> {
        if !self.crypt.keys.inherits_in(section) {
            return Ok(());
        }
        self.adopt_with(section, &mut self.bounce.borrow(1))
    }

    fn adopt_with(&self, section: usize, scratch: &mut [u8]) -> Result<(), AccessError> {
        let is_inherited = |page: &Page<'_>| self.crypt.snapshot_of(page).is_some();
        self.step(IfLocked::Fail, || {
            self.reseal(section, is_inherited, scratch)
        })
    }

    fn rekey_section(&self, section: usize, mut scratch: Loan<'_>) -> Result<(), AccessError> {
        let keys = &self.crypt.keys;
        let had_a_key = if let Some(own) = keys.inherited_by(section) {
            let had_a_key = keys.inherits_in(own);
            self.adopt_with(own, &mut scratch).map(|()| had_a_key)?
        } else {
            let reseal = || self.reseal(section, |page| page.state == State::Crypt, &mut scratch);
            self.step(IfLocked::Fail, || keys.rekey(section, reseal))?
        };
        self.counters.rekeys.fetch_add(had_a_key.into(), Relaxed);
        Ok(())
    }

    fn reseal(
        &self,
        section: usize,
        wanted: impl Fn(&Page<'_>) -> bool,
        scratch: &mut [u8],
    ) -> Result<(), Fatal> {
        let first = section * SECTION_PAGES;
        self.pool.bounce_lent(1);
        let resealed = self.crypt.with_cipher(|cipher| {
            for number in first..self.pages.len().min(first + SECTION_PAGES) {
                let mut page = self.pages.lock(number);
                if wanted(&page) {
                    cipher.open(&page, scratch)?;
                    cipher.seal(&mut page, scratch)?;
                }
            }
            Ok(())
        });
        self.pool.bounce_returned(1);
        resealed
    }
}
