//! Chooses which pages leave Clear, and which enter it on a guess. It is pure: page numbers in,
//! page numbers out. So [`replay`] can run it on a recorded trace.

mod lists;
mod replay;
mod runs;
mod successors;

use crate::budget::Budget;
pub(crate) use lists::IDLE_SWEEPS;
use lists::Lists;
pub(crate) use replay::replay_in;
pub use replay::{Replay, replay};
use runs::ReadAhead;
use successors::{Guesses, Successors};

/// A way of choosing. All but the default are baselines, and never prefetch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Resists loops and scans, and prefetches runs and learnt successors.
    #[default]
    Adaptive,
    /// The page that came in first goes first.
    Fifo,
    /// The same, but a page that was seen in use goes round again.
    SecondChance,
    /// The page that was seen in use longest ago goes first.
    Lru,
}

/// The state of a [`Policy`].
pub(crate) struct Chooser {
    pub(crate) lists: Lists,
    prefetch: Option<(ReadAhead, Successors)>,
}

/// What to bring in for a fault.
pub(crate) struct Plan {
    /// This many pages from the fault's own on, as far as they are outside Clear.
    pub(crate) run: usize,
    pub(crate) successors: Guesses,
}

impl Chooser {
    pub(crate) fn new(policy: Policy, pages: usize, budget: Budget) -> Self {
        let prefetch = || (ReadAhead::default(), Successors::new(pages));
        Self {
            lists: Lists::new(policy, pages, budget),
            prefetch: (policy == Policy::Adaptive).then(prefetch),
        }
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        let learnt = self.prefetch.as_ref().map(|(_, s)| s.metadata_bytes());
        self.lists.metadata_bytes() + learnt.unwrap_or(0)
    }

    /// Plans up to `max` pages for a fault on `page`, that one included.
    pub(crate) fn plan(&mut self, page: usize, max: usize) -> Plan {
        let Some((runs, successors)) = &mut self.prefetch else {
            return Plan {
                run: 1,
                successors: Guesses::new(),
            };
        };
        let successors = successors.guess(page, max - 1, |other| !self.lists.contains(other));
        let run = runs.window(page, max);
        Plan {
            run: if successors.is_empty() { run } else { 1 },
            successors,
        }
    }
}
