//! Spots runs of faults on rising page numbers, and sizes the read-ahead for them.

/// Runs followed at once: a copy alone has two, and each thread has its own.
const STREAMS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The page after the last one brought in.
    next: usize,
    /// Zero for a stream that is not in use.
    window: usize,
}

/// The latest streams, the most recently confirmed first.
#[derive(Default)]
pub(crate) struct ReadAhead([Stream; STREAMS]);

impl ReadAhead {
    /// How many pages to bring in for a fault on `page`, that one included: from 1 to `max`.
    pub(crate) fn window(&mut self, page: usize, max: usize) -> usize {
        // The pager may have brought in less than the window, so any page within it continues
        // the run.
        let continues = |stream: &Stream| page <= stream.next && stream.next - page < stream.window;
        let (index, window) = match self.0.iter().position(continues) {
            Some(index) => (index, (self.0[index].window * 2).min(max)),
            None => (STREAMS - 1, 1),
        };
        let next = page + window;
        self.0[index] = Stream { next, window };
        self.0[..=index].rotate_right(1);
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_runs_each_grow_to_the_maximum() {
        let mut ahead = ReadAhead::default();
        let mut next = [0, 5000];
        for expected in [1, 2, 4, 8, 16, 16] {
            for page in &mut next {
                assert_eq!(ahead.window(*page, 16), expected);
                *page += expected;
            }
        }
    }

    #[test]
    fn scattered_faults_read_nothing_ahead() {
        let mut ahead = ReadAhead::default();
        assert!((0..1000).all(|step| ahead.window(step * 7919 % 10_007, 16) == 1));
    }
}
