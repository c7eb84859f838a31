//! The faults that have been read and not yet served.
//!
//! Threads that take turns each lose their pages before their next turn. So the latest fault is
//! served first: a few threads run on in Clear, while the others wait.

use std::collections::VecDeque;

/// So that none waits for ever, the oldest has one turn in this many.
const TURNS: usize = 256;

#[derive(Default)]
pub(super) struct Waiting {
    pages: VecDeque<usize>,
    turn: usize,
}

impl Waiting {
    pub(super) fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    pub(super) fn push(&mut self, page: usize) {
        self.pages.push_back(page);
    }

    pub(super) fn pop(&mut self) -> Option<usize> {
        self.turn = (self.turn + 1) % TURNS;
        match self.turn {
            0 => self.pages.pop_front(),
            _ => self.pages.pop_back(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_goes_first_and_none_starves() {
        let (mut waiting, mut turns) = (Waiting::default(), [0; 10]);
        (0..10).for_each(|thread| waiting.push(thread));
        for turn in 1..10 * TURNS {
            let thread = waiting.pop().unwrap();
            assert!(turn >= TURNS || thread == 9);
            turns[thread] += 1;
            waiting.push(thread);
        }
        assert!(!turns.contains(&0), "{turns:?}");
    }
}
