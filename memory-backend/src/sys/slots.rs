//! A small set of slot numbers that hands out contiguous runs.

use std::ops::Range;

use crate::units::MAX_RUN;

/// A set of the numbers below `WORDS * MAX_RUN`. A run never crosses a multiple of `MAX_RUN`.
pub(crate) struct SlotSet<const WORDS: usize>([u64; WORDS]);

impl<const WORDS: usize> SlotSet<WORDS> {
    /// The set of the first `count` numbers.
    pub(crate) fn first(count: usize) -> Self {
        let mut set = Self([0; WORDS]);
        (0..count).for_each(|slot| set.insert(slot..slot + 1));
        set
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn insert(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.0[run.start / MAX_RUN] |= mask(&run);
        }
    }

    pub(crate) fn remove(&mut self, run: Range<usize>) {
        self.0[run.start / MAX_RUN] &= !mask(&run);
    }

    /// The lowest run of `want` slots or, with none that long, the longest.
    pub(crate) fn find(&self, want: usize) -> Option<Range<usize>> {
        let mut best = 0..0;
        for (index, &word) in self.0.iter().enumerate() {
            let mut rest = word;
            while rest != 0 {
                let bit = rest.trailing_zeros() as usize;
                let start = index * MAX_RUN + bit;
                let run = start..start + (rest >> bit).trailing_ones() as usize;
                if run.len() >= want {
                    return Some(start..start + want);
                }
                rest &= !mask(&run);
                if run.len() > best.len() {
                    best = run;
                }
            }
        }
        (!best.is_empty()).then_some(best)
    }

    /// Removes what [`Self::find`] finds.
    pub(crate) fn take(&mut self, want: usize) -> Option<Range<usize>> {
        self.find(want).inspect(|run| self.remove(run.clone()))
    }
}

fn mask(run: &Range<usize>) -> u64 {
    u64::MAX >> (MAX_RUN - run.len()) << (run.start % MAX_RUN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hands_out_each_slot_once_and_the_longest_run_there_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut set = SlotSet::<3>::first(150);
        let mut model: Vec<bool> = (0..192).map(|slot| slot < 150).collect();
        let mut out: Vec<Range<usize>> = Vec::new();
        for _ in 0..20_000 {
            if rng.bool() && !out.is_empty() {
                let run = out.swap_remove(rng.usize(..out.len()));
                model[run.clone()].fill(true);
                set.insert(run);
            } else {
                let want = rng.usize(1..=MAX_RUN);
                let runs = model
                    .chunks(MAX_RUN)
                    .flat_map(|word| word.split(|free| !free));
                let longest = runs.map(<[bool]>::len).max().unwrap();
                let run = set.take(want).unwrap_or(0..0);
                assert_eq!(run.len(), want.min(longest));
                assert!(model[run.clone()].iter().all(|&free| free));
                model[run.clone()].fill(false);
                out.push(run);
            }
            assert_eq!(set.len(), model.iter().filter(|&&free| free).count());
        }
    }
}
