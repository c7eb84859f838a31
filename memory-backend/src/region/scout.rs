//! Finds the pages in Clear that could be public. One in constant use is never evicted, and so would
//! never be recognised.

use std::sync::Arc;

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::{Gated, IfLocked, Mode};
use super::publisher::Publisher;
use super::steps::Steps;
use crate::crypt::pages::Page;
use crate::memory::bounce::BounceReserve;
use crate::sys::scrub::scrubbed;
use crate::units::MAX_RUN;
use crate::{AccessError, Fatal};

/// The most pages that one turn reads.
const PER_TURN: usize = 1024;

pub(super) struct Scout {
    pub(super) steps: Steps,
    pub(super) clear: Arc<Clear>,
    pub(super) bounce: Arc<BounceReserve>,
    pub(super) evictor: Arc<Evictor>,
    pub(super) publisher: Arc<Publisher>,
}

/// How far it has come.
#[derive(Default)]
pub(super) struct Tour {
    /// The pages that it has yet to read.
    left: Vec<usize>,
    /// The count of faults when it set out.
    faults: u64,
    had_code: bool,
}

impl Scout {
    /// Goes on with the `tour`. A new one starts only after a fault, so an idle memory costs nothing.
    pub(super) fn take_a_turn(&self, tour: &mut Tour) -> Result<(), AccessError> {
        let catalogue = self.publisher.catalogue.lock();
        let (has_code, is_empty) = (catalogue.has_code(), catalogue.is_empty());
        drop(catalogue);
        tour.had_code = has_code || tour.had_code && !self.retract_the_kernel();
        if !is_empty && tour.left.is_empty() && tour.faults != self.clear.faults() {
            (tour.faults, tour.left) = (self.clear.faults(), self.clear.listed());
        }
        let pages = tour
            .left
            .split_off(tour.left.len().saturating_sub(PER_TURN));
        for pages in pages.chunks(MAX_RUN) {
            // Stuck I/O may hold every bounce frame, and must not hold up the keeper's other work.
            let Some(mut scratch) = self.bounce.try_borrow(1) else {
                break;
            };
            self.steps.run(IfLocked::Fail, |gated| {
                self.clear.pool.bounce_lent(1);
                let known = self.known_among(gated, pages, &mut scratch);
                drop(scratch);
                self.clear.pool.bounce_returned(1);
                self.evictor.evict_these(gated, &known?)
            })?;
        }
        Ok(())
    }

    /// For when its code has turned out to be something else. Returns whether it is done.
    fn retract_the_kernel(&self) -> bool {
        let retracted = self.steps.run_alone(Mode::Open, Mode::Open, |gated| {
            let pages = self.publisher.of_the_kernel();
            self.publisher.retract_these(gated, &pages).map(Some)
        });
        retracted.is_ok()
    }

    /// This only picks the pages. They may change until the eviction, which decides.
    fn known_among(
        &self,
        gated: Gated<'_>,
        pages: &[usize],
        scratch: &mut [u8],
    ) -> Result<Vec<usize>, Fatal> {
        let mut known = Vec::new();
        scrubbed(|stack| {
            for &number in pages {
                if let Some(page) = self.clear.pages.try_lock(number).and_then(Page::mapped) {
                    self.clear.pool.read(gated, &page, 0, scratch)?;
                    let found = (self.publisher.catalogue.lock()).recognise(stack, number, scratch);
                    known.extend(found.map(|_| number));
                }
            }
            Ok(known)
        })
    }
}
