//! Does the same to many sockets at once, so that one that is stuck delays no other.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

/// Why there is no outcome.
#[derive(Debug, thiserror::Error)]
pub enum NoOutcome {
    /// The time ran out. The work may yet be done.
    #[error("no answer after {}", humantime::format_duration(*.0))]
    Silent(Duration),
    /// The work was not begun.
    #[error("cannot start a thread: {0}")]
    NoThread(io::Error),
}

/// Gives each of `items` a thread that does `work`. It reports each item's place and outcome as they
/// come, and after `patience` those that are left.
pub fn fan_out<Item: Send + 'static, Outcome: Send + 'static>(
    items: impl IntoIterator<Item = Item>,
    patience: Duration,
    work: impl Fn(Item) -> Outcome + Send + Sync + 'static,
    mut report: impl FnMut(usize, Result<Outcome, NoOutcome>),
) {
    let ((sender, outcomes), start) = (channel(), Instant::now());
    let (work, mut silent) = (Arc::new(work), BTreeSet::new());
    for (index, item) in items.into_iter().enumerate() {
        let (work, sender) = (Arc::clone(&work), sender.clone());
        match thread::Builder::new().spawn(move || drop(sender.send((index, work(item))))) {
            Ok(_) => _ = silent.insert(index),
            Err(error) => report(index, Err(NoOutcome::NoThread(error))),
        }
    }
    drop(sender);
    let left = || patience.saturating_sub(start.elapsed());
    while let Ok((index, outcome)) = outcomes.recv_timeout(left()) {
        silent.remove(&index);
        report(index, Ok(outcome));
    }
    for index in silent {
        report(index, Err(NoOutcome::Silent(patience)));
    }
}
