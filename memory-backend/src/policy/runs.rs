//! Spots runs of faults on rising or falling page numbers, and sizes the read-ahead for them.

/// Runs followed closely: a copy alone has two, and each thread has its own.
const STREAMS: usize = 8;
/// Places for the runs that those have displaced.
const PARKED: usize = 1024;

/// The pages to bring in for a fault: its own, and those after it or before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Window {
    page: usize,
    /// Zero for a stream that is not in use.
    pub(crate) len: usize,
    /// A guest's kernel hands out freed pages in the reverse order.
    pub(crate) is_falling: bool,
}

impl Window {
    /// The page on which its run would fault next.
    fn next(self) -> usize {
        match self.is_falling {
            true => self.page.wrapping_sub(self.len),
            false => self.page + self.len,
        }
    }

    /// The pager may have brought in less than the window, so any page within it continues the run.
    fn is_continued_by(self, page: usize) -> bool {
        let has_its_direction = self.len == 1 || self.is_falling == (page < self.page);
        has_its_direction && (1..=self.len).contains(&page.abs_diff(self.page))
    }
}

#[derive(Default)]
pub(crate) struct ReadAhead {
    /// The most recently confirmed first.
    latest: [Window; STREAMS],
    /// By a hash of their next pages, so only a fault on that very page finds one.
    parked: Vec<Window>,
}

impl ReadAhead {
    /// One that follows hundreds of threads. Among the few pages of a guest's working set it would
    /// take chance neighbours for runs.
    pub(crate) fn for_many_threads() -> Self {
        Self {
            parked: vec![Window::default(); PARKED],
            ..Self::default()
        }
    }

    /// What to bring in for a fault on `page`: from 1 to `max` pages.
    pub(crate) fn window(&mut self, page: usize, max: usize) -> Window {
        let found = self
            .latest
            .iter()
            .position(|last| last.is_continued_by(page));
        let (index, last) = match found {
            Some(index) => (index, self.latest[index]),
            None => (STREAMS - 1, self.swap_oldest_for(page)),
        };
        let window = Window {
            page,
            len: (2 * last.len).clamp(1, max),
            is_falling: last.len > 0 && page < last.page,
        };
        self.latest[index] = window;
        self.latest[..=index].rotate_right(1);
        window
    }

    /// Parks the oldest stream, and takes out the one that `page` continues, if there is any.
    fn swap_oldest_for(&mut self, page: usize) -> Window {
        let place = |next: usize| next.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - PARKED.ilog2());
        let found = (self.parked.get_mut(place(page))).filter(|stream| stream.next() == page);
        let (found, oldest) = (found.map(std::mem::take), self.latest[STREAMS - 1]);
        if let Some(parked) = self.parked.get_mut(place(oldest.next())) {
            *parked = oldest;
        }
        found.unwrap_or_default()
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
                assert_eq!(ahead.window(*page, 16).len, expected);
                *page += expected;
            }
        }
    }

    #[test]
    fn a_falling_run_grows_downwards() {
        let (mut ahead, mut page) = (ReadAhead::default(), 100);
        for expected in [1, 2, 4, 8, 16, 16] {
            let window = ahead.window(page, 16);
            assert_eq!((window.len, window.is_falling), (expected, expected > 1));
            page -= expected;
        }
    }

    #[test]
    fn a_hundred_threads_that_take_turns_get_long_windows() {
        let pages_after_2000_faults = |mut ahead: ReadAhead| {
            let mut next: Vec<_> = (0..100).map(|thread| thread * 16_384).collect();
            let step = |turn: usize| {
                let window = ahead.window(next[turn % 100], 64).len;
                next[turn % 100] += window;
                window
            };
            (0..2000).map(step).sum::<usize>()
        };
        assert_eq!(pages_after_2000_faults(ReadAhead::default()), 2000);
        assert!(pages_after_2000_faults(ReadAhead::for_many_threads()) > 50_000);
    }

    #[test]
    fn scattered_faults_read_nothing_ahead() {
        let mut ahead = ReadAhead::default();
        assert!((0..1000).all(|step| ahead.window(step * 7919 % 10_007, 16).len == 1));
    }
}
