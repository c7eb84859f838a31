//! The work that time brings: drops idle keys, replaces worn ones, seals idle pages, looks for public
//! ones, and shrinks a Clear that has grown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::IfLocked;
use super::rekey::Rekeyer;
use super::resize::Resizer;
use super::scout::{Scout, Tour};
use super::steps::Steps;
use super::trace::Trace;
use crate::Protection;
use crate::crypt::cipher::Crypt;
use crate::memory::bounce::BounceReserve;
use crate::policy::IDLE_SWEEPS;
use crate::sys::registers;

/// Background rekeying takes at most one part in this many of the keeper's time.
const REKEY_SHARE: u32 = 10;
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// Saved registers are overwritten no more often, for it stops each busy thread for some 100 µs.
const REGISTERS_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Keeper {
    pub(super) steps: Steps,
    pub(super) clear: Arc<Clear>,
    pub(super) crypt: Arc<Crypt>,
    pub(super) bounce: Arc<BounceReserve>,
    pub(super) evictor: Arc<Evictor>,
    pub(super) rekeyer: Arc<Rekeyer>,
    pub(super) resizer: Arc<Resizer>,
    pub(super) scout: Scout,
    pub(super) trace: Arc<Trace>,
}

impl Keeper {
    /// The body of the keeper thread.
    pub(super) fn run(&self, protection: &Protection) {
        let idle_after = protection.seal_idle_after;
        let sweep_period = idle_after.map(|idle| idle / IDLE_SWEEPS.into());
        let key_period = protection.drop_keys_after.min(protection.rekey_after) / 4;
        let tick = key_period.min(sweep_period.unwrap_or(Duration::MAX));
        let tick = tick.clamp(Duration::from_millis(5), LONGEST_TICK);

        let (start, mut swept, mut cursor) = (Instant::now(), Instant::now(), 0);
        let (mut overwritten, mut scouted, mut tour) = (start, start, Tour::default());
        while self.steps.gate.sleep(tick) {
            self.bounce.wipe_recalled();
            self.clear.pool.renew_holds(&self.bounce.frames);
            self.trace.flush();
            // Each fails only if the memory is locked or wiped, and then there is nothing to do.
            let _ = self.steps.run(IfLocked::Fail, |_| {
                self.crypt.tick(start.elapsed(), protection);
                Ok(())
            });
            let allowance = tick / REKEY_SHARE;
            let _ = self.rekeyer.rekey_worn(protection, &mut cursor, allowance);
            if sweep_period.is_some_and(|period| swept.elapsed() >= period) {
                swept = Instant::now();
                let _ = self.evictor.evict_idle();
            }
            self.resizer.shrink_if_calm();
            if scouted.elapsed() >= LONGEST_TICK {
                scouted = Instant::now();
                let _ = self.scout.take_a_turn(&mut tour);
            }
            if overwritten.elapsed() >= REGISTERS_PERIOD {
                overwritten = Instant::now();
                registers::overwrite_all(Duration::ZERO);
            }
        }
    }
}
