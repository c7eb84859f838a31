//! Predictions, from a source of hits that a test feeds.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memory_backend::{ActionError, AdviceError, Recency};
use parking_lot::Mutex;

use crate::{WORDS, memory, words};

const BRIEFLY: Duration = Duration::from_millis(20);

/// Reports the next `pace` pages of a loop over `pages` scattered ones.
struct Loop {
    pages: usize,
    pace: usize,
    /// Of steps, so far.
    count: Arc<Mutex<usize>>,
}

fn page_of(step: usize, pages: usize) -> usize {
    step % pages * 7 % 8191
}

impl Recency for Loop {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> std::io::Result<()> {
        let mut count = self.count.lock();
        (*count..*count + self.pace).for_each(|step| touched(page_of(step, self.pages)));
        *count += self.pace;
        Ok(())
    }
}

#[test]
fn the_first_size_with_no_faults_predicted_has_none() {
    for (pages, clear_pages) in [(300, 4096), (1500, 256), (1500, 4096)] {
        let (memory, count) = (memory(8192, clear_pages, 1), Arc::default());
        memory.set_recency(Some(Box::new(Loop {
            pages,
            pace: pages,
            count: Arc::clone(&count),
        })));
        let advice = memory.advise(BRIEFLY).unwrap();
        assert!(*count.lock() >= 3 * pages);
        assert_eq!((advice.pages, advice.pages_seen), (clear_pages, pages));
        assert_eq!(memory.stats().pages, clear_pages);
        let sizes = &advice.sizes;
        assert!(sizes[0].pages == 128 && sizes[0].faults_per_second > 0.0);
        assert!(sizes.iter().any(|size| size.pages == clear_pages));
        let mut quiet = sizes.iter().filter(|size| size.faults_per_second == 0.0);
        let enough = quiet.next().unwrap().pages;
        assert!(advice.recommended <= enough);

        memory.set_recency(None);
        let real_faults = |size| {
            memory.resize(size).unwrap();
            let touch = |step| words(&memory)[page_of(step, pages) * WORDS].store(1, Relaxed);
            (0..20 * pages).for_each(touch);
            let before = memory.stats().faults;
            (0..pages).for_each(touch);
            memory.stats().faults - before
        };
        assert_eq!(real_faults(enough), 0, "{advice:?}");
        assert!(real_faults(enough * 2 / 3) > 0, "{advice:?}");
    }
}

#[test]
fn with_nothing_to_go_on_it_says_why() {
    let memory = memory(64, 128, 1);
    assert_eq!(memory.advise(BRIEFLY), Err(AdviceError::Blind));
    let (pages, pace, count) = (1, 0, Arc::default());
    memory.set_recency(Some(Box::new(Loop { pages, pace, count })));
    assert_eq!(memory.advise(BRIEFLY), Err(AdviceError::Idle));
    std::thread::scope(|scope| {
        let watchers = [(); 2].map(|()| scope.spawn(|| memory.advise(Duration::MAX)));
        crate::eventually(|| watchers.iter().any(|watcher| watcher.is_finished()));
        crate::lock(&memory, &[]);
        let errors = watchers.map(|watcher| watcher.join().unwrap().unwrap_err());
        assert!(errors.contains(&AdviceError::Busy));
        assert!(errors.contains(&ActionError::Locked.into()));
    });
}
