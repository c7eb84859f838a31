//! Chooses which pages leave Clear, and which enter it on a guess. It is pure: page numbers in,
//! page numbers out. So [`replay`](replay::replay) can run it on a recorded trace.

pub(crate) mod advice;
pub(crate) mod budget;
mod lists;
mod plan;
pub(crate) mod range;
pub(crate) mod replay;
mod runs;
mod successors;
pub(crate) mod thrashing;

use crate::policy::budget::{Budget, SLOWEST_PACE};
pub(crate) use lists::IDLE_SWEEPS;
use lists::Lists;
pub use lists::Policy;
pub(crate) use plan::{Plan, Run, Runs, runs_of};
use runs::ReadAhead;
use successors::{Guesses, Successors};

/// The pace follows about this many of the latest faults.
const MEMORY: usize = 4;

/// The state of a [`Policy`].
pub(crate) struct Chooser {
    pub(crate) lists: Lists,
    prefetch: Option<(ReadAhead, Successors)>,
    /// A moving sum of the pages planned for each fault: `MEMORY` times their average.
    planned: usize,
}

impl Chooser {
    pub(crate) fn new(policy: Policy, pages: usize, budget: Budget) -> Self {
        let runs = match budget.is_for_a_process {
            true => ReadAhead::for_many_threads(),
            false => ReadAhead::default(),
        };
        let prefetch = || (runs, Successors::new(pages));
        Self {
            lists: Lists::new(policy, pages, budget),
            prefetch: (policy == Policy::Adaptive).then(prefetch),
            planned: 0,
        }
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        let learnt = self.prefetch.as_ref().map(|(_, s)| s.metadata_bytes());
        self.lists.metadata_bytes() + learnt.unwrap_or(0)
    }

    /// Plans up to a batch of pages for a fault on `page`, that one included, and sets the pace.
    pub(crate) fn plan(&mut self, page: usize) -> Plan {
        let max = self.lists.budget.batch;
        let Some((runs, successors)) = &mut self.prefetch else {
            return Plan {
                run: 1,
                successors: Guesses::new(),
            };
        };
        let (window, is_wanted) = (runs.window(page, max), |other| !self.lists.contains(other));
        // The history mixes the threads of a process, so there a run is the better guess.
        let mut successors = match self.lists.budget.is_for_a_process && window.len > 1 {
            true => Guesses::new(),
            false => successors.guess(page, max - 1, is_wanted),
        };
        let mut run = 1;
        if successors.is_empty() && window.is_falling {
            let below = (page + 1).saturating_sub(window.len)..page;
            successors.extend(below.rev().filter(|&other| is_wanted(other)));
        } else if successors.is_empty() {
            run = window.len;
        }
        self.planned = self.planned - self.planned / MEMORY + run + successors.len();
        self.lists.budget.pace = (self.planned / MEMORY).clamp(SLOWEST_PACE, max);
        Plan { run, successors }
    }
}
