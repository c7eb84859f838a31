//! Runs a policy on a trace, with the shares, batches and samples of a real memory.

use super::{Chooser, Policy};
use crate::ResizeError;
use crate::policy::budget::Budget;

/// What a trace cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replay {
    /// Accesses that found their page outside Clear.
    pub faults: usize,
    /// Pages brought in on a guess.
    pub prefetched: usize,
    /// The frames that hold pages when the evictor starts: the rest are free, or for I/O.
    pub frames: usize,
}

/// Takes each page of `trace` as one access by one thread, whose hits a [`Recency`](crate::Recency)
/// source sees.
pub fn replay(policy: Policy, trace: &[u32], clear_pages: usize) -> Result<Replay, ResizeError> {
    let pages = trace.iter().max().map_or(0, |&page| page as usize) + 1;
    let budget = Budget::new(clear_pages, 1, pages)?;
    Ok(replay_in(policy, budget, pages, trace, 0))
}

/// The same in a memory of `pages`, counting nothing for the first `warm_up` accesses.
pub(crate) fn replay_in<'a>(
    policy: Policy,
    budget: Budget,
    pages: usize,
    trace: impl IntoIterator<Item = &'a u32>,
    warm_up: usize,
) -> Replay {
    let mut chooser = Chooser::new(policy, pages, budget);
    let mut cost = Replay {
        frames: budget.frames - budget.low(),
        ..Replay::default()
    };
    let (mut is_used, mut used, mut unsampled) = (vec![false; pages], Vec::new(), 0);
    for (now, page) in trace.into_iter().map(|&page| page as usize).enumerate() {
        if !std::mem::replace(&mut is_used[page], true) {
            used.push(page);
        }
        if chooser.lists.contains(page) {
            continue;
        }
        let plan = chooser.plan(page);
        let lists = &mut chooser.lists;
        let run = (page + 1..pages.min(page + plan.run)).take_while(|&next| !lists.contains(next));
        let guesses: Vec<_> = plan.successors.into_iter().chain(run).collect();
        guesses.iter().for_each(|&guess| lists.prefetched(guess));
        lists.faulted(page);
        unsampled += 1;
        if now >= warm_up {
            (cost.faults, cost.prefetched) = (cost.faults + 1, cost.prefetched + guesses.len());
        }

        let budget = lists.budget;
        if lists.len() > budget.frames - budget.low() {
            if !budget.is_for_a_process && unsampled >= budget.sample_interval(pages) {
                unsampled = 0;
                used.sort_unstable();
                for page in used.drain(..) {
                    is_used[page] = false;
                    lists.touched(page);
                }
            }
            while lists.len() > budget.frames - budget.high() {
                lists.evict(budget.pace, |_| true);
            }
        }
    }
    cost
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASELINES: [Policy; 3] = [Policy::Fifo, Policy::SecondChance, Policy::Lru];

    fn scattered(step: u32) -> u32 {
        step * 7919 % 100_003
    }

    #[test]
    fn a_loop_larger_than_clear_defeats_fifo_and_not_the_default() {
        let trace: Vec<_> = (0..1300).map(scattered).cycle().take(1300 * 30).collect();
        let cost = |policy| replay(policy, &trace, 1024).unwrap();
        assert_eq!(cost(Policy::Fifo).faults, trace.len());
        assert!(BASELINES.iter().all(|&policy| cost(policy).prefetched == 0));
        let adaptive = cost(Policy::Adaptive);
        assert!(adaptive.faults < trace.len() / 5, "{adaptive:?}");
        assert!(
            adaptive.faults + adaptive.prefetched < trace.len() / 2,
            "{adaptive:?}"
        );
    }

    #[test]
    fn only_fifo_throws_out_a_page_that_is_in_constant_use() {
        let steps = (200..20_200).flat_map(|step| [step % 200, step]);
        let trace: Vec<_> = steps.map(scattered).collect();
        let refaults = |policy| replay(policy, &trace, 1024).unwrap().faults - 20_200;
        assert!(refaults(Policy::Fifo) > 3000);
        // Each may go once, before the first sample of hits.
        assert!(refaults(Policy::SecondChance) <= 200 && refaults(Policy::Lru) <= 200);
    }
}
