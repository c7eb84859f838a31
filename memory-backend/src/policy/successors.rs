//! Learns in what order pages were needed, and guesses that they will be needed so again.
//!
//! A *history* lists the latest pages that entered Clear, and once more those that were guessed but
//! happened to be there: next time they may not be. A fault on a page that is in it suggests
//! the pages that came next last time. A *stream* is a guess that the guest is repeating one part
//! of the history: each fault just past its end confirms it and doubles its depth. A new stream
//! starts with a depth that follows how often streams have been confirmed, down to none at all.

use arrayvec::ArrayVec;

use crate::units::MAX_RUN;

const LONGEST_HISTORY: usize = 4096;
/// Streams followed at once: interrupts and other vCPUs interleave theirs.
const STREAMS: usize = 8;
/// How far from its end a fault still confirms a stream.
const SLACK: usize = 3;
/// Marks a page in the history that did not enter Clear there.
const PASSED: u32 = 1 << 31;
/// The scale of `trust`.
const CERTAIN: usize = 1024;

pub(crate) type Guesses = ArrayVec<usize, MAX_RUN>;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The place in the history after the last guess.
    next: usize,
    depth: usize,
}

pub(crate) struct Successors {
    /// A ring. Places count up for ever, and the latest `history.len()` of them are valid.
    history: Box<[u32]>,
    len: usize,
    /// For each hash of a page, its latest index in the ring.
    latest: Box<[u16]>,
    /// The most recently used first.
    streams: [Stream; STREAMS],
    /// A moving average of how many faults confirm a stream.
    trust: usize,
}

impl Successors {
    pub(crate) fn new(pages: usize) -> Self {
        let len = (pages / 16)
            .next_power_of_two()
            .clamp(4 * MAX_RUN, LONGEST_HISTORY);
        Self {
            history: vec![u32::MAX; len].into(),
            len,
            latest: vec![0; 2 * len].into(),
            streams: Default::default(),
            trust: 0,
        }
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        size_of_val(&*self.history) + size_of_val(&*self.latest)
    }

    /// Learns of a fault on `page`, and guesses up to `max` pages that are `wanted`.
    pub(crate) fn guess(
        &mut self,
        page: usize,
        max: usize,
        wanted: impl Fn(usize) -> bool,
    ) -> Guesses {
        let (mut guesses, mut entries) = (Guesses::new(), ArrayVec::<u32, MAX_RUN>::new());
        let confirmed = (self.streams.iter().enumerate()).find_map(|(index, stream)| {
            let mut near = stream.next..stream.next + SLACK;
            Some((index, near.find(|&place| self.at(place) == Some(page))?))
        });
        self.trust = self.trust - self.trust / 32 + confirmed.map_or(0, |_| CERTAIN / 32);
        let found = match confirmed {
            Some((index, place)) => Some((index, place, (2 * self.streams[index].depth).max(2))),
            None => (self.find(page)).map(|place| (STREAMS - 1, place, self.first_depth())),
        };
        if let Some((index, place, depth)) = found {
            let (depth, mut next) = (depth.min(max), place + 1);
            while let Some(other) = self.at(next).filter(|_| next <= place + depth) {
                let entry = self.history[next % self.history.len()];
                if other != page && wanted(other) && !guesses.contains(&other) {
                    guesses.push(other);
                    entries.push(entry & !PASSED);
                } else if other != page && entry & PASSED == 0 {
                    entries.push(entry | PASSED);
                }
                next += 1;
            }
            self.streams[index] = Stream { next, depth };
            self.streams[..=index].rotate_right(1);
        }
        // Guesses too, or a good one would be forgotten because it caused no fault.
        self.append(u32::try_from(page).expect("a memory has fewer than 2^31 pages"));
        entries.into_iter().for_each(|entry| self.append(entry));
        guesses
    }

    fn first_depth(&self) -> usize {
        (4 * self.trust / CERTAIN).saturating_sub(1)
    }

    fn at(&self, place: usize) -> Option<usize> {
        let is_valid = place < self.len && self.len - place <= self.history.len();
        is_valid.then(|| (self.history[place % self.history.len()] & !PASSED) as usize)
    }

    fn find(&self, page: usize) -> Option<usize> {
        let index = usize::from(self.latest[self.hash(page)]);
        let place = self.len - 1 - (self.len - 1 - index) % self.history.len();
        (self.at(place) == Some(page)).then_some(place)
    }

    fn append(&mut self, entry: u32) {
        let (index, page) = (self.len % self.history.len(), (entry & !PASSED) as usize);
        self.history[index] = entry;
        self.latest[self.hash(page)] = u16::try_from(index).expect("the history is short");
        self.len += 1;
    }

    fn hash(&self, page: usize) -> usize {
        page.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - self.latest.len().ilog2())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The faults and the guesses, if no page stays in Clear beyond its one use.
    fn follow(trace: impl Iterator<Item = usize>) -> (usize, usize) {
        let (mut successors, mut ready) = (Successors::new(1 << 16), BTreeSet::new());
        let (mut faults, mut guessed) = (0, 0);
        for page in trace {
            if !ready.remove(&page) {
                let guesses = successors.guess(page, 32, |other| !ready.contains(&other));
                assert!(guesses.len() <= 32 && !guesses.contains(&page));
                (faults, guessed) = (faults + 1, guessed + guesses.len());
                ready.extend(guesses);
            }
        }
        (faults, guessed)
    }

    #[test]
    fn a_scattered_sequence_that_repeats_is_learnt() {
        let (faults, _) = follow(
            (0..500)
                .map(|step| step * 7919 % 10_007)
                .cycle()
                .take(500 * 21),
        );
        assert!(faults < 500 + 20 * 25, "{faults}");
    }

    #[test]
    fn random_faults_bring_almost_no_guesses() {
        let mut rng = fastrand::Rng::with_seed(40);
        let (faults, guessed) = follow((0..50_000).map(|_| rng.usize(..5000)));
        assert!(
            guessed < faults / 20,
            "{guessed} guesses for {faults} faults"
        );
    }
}
