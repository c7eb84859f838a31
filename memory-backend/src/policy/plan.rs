//! What to bring in for a fault, and in what order. Both pagers follow it.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::successors::Guesses;
use crate::units::MAX_RUN;

/// The policy's guesses for one fault.
pub(crate) struct Plan {
    /// This many pages from the fault's own on, as far as they are outside Clear.
    pub(crate) run: usize,
    pub(crate) successors: Guesses,
}

/// Pages that are brought in with one move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) pages: Range<usize>,
    /// A thread waits for the first of them.
    pub(crate) is_awaited: bool,
}

pub(crate) type Runs = ArrayVec<Run, MAX_RUN>;

impl Plan {
    /// For a pager whose numbers for pages are not the policy's.
    pub(crate) fn renumbered(mut self, page_of: impl Fn(usize) -> usize) -> Self {
        for successor in &mut self.successors {
            *successor = page_of(*successor);
        }
        self
    }

    /// The runs for a fault on `page`, with no other page that `may_guess` refuses. The fault's own
    /// comes last: once awake, its thread would fault on the guesses.
    pub(crate) fn runs(mut self, page: usize, may_guess: impl Fn(usize) -> bool) -> Runs {
        let ahead = (page + 1..page + self.run).take_while(|&next| may_guess(next));
        let own = page..page + 1 + ahead.count();
        let guesses = &mut self.successors;
        guesses.sort_unstable();
        // Two of the policy's numbers may have been renumbered to one page.
        let mut last = None;
        guesses.retain(|&mut guess| {
            last.replace(guess) != Some(guess) && !own.contains(&guess) && may_guess(guess)
        });
        let run = |is_awaited| move |pages| Run { pages, is_awaited };
        let guessed = runs_of(guesses).map(run(false));
        guessed.chain([own].map(run(true))).collect()
    }
}

/// Cuts rising `pages` into runs with no gap.
pub(crate) fn runs_of(pages: &[usize]) -> impl Iterator<Item = Range<usize>> {
    let runs = pages.chunk_by(|page, next| page + 1 == *next);
    runs.map(|run| run[0]..run[0] + run.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_come_first_in_runs_and_refused_pages_never() {
        let plan = Plan {
            run: 8,
            successors: [31, 5, 30, 10, 13, 32, 5].into_iter().collect(),
        };
        let runs = plan.runs(10, |page| page != 13);
        let runs: Vec<_> = runs.into_iter().map(|r| (r.pages, r.is_awaited)).collect();
        assert_eq!(runs, [(5..6, false), (30..33, false), (10..13, true)]);
    }
}
