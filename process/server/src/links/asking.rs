//! Gives many pagers a task at once, so that one that is stuck delays no other.

use std::collections::HashMap;
use std::mem::replace;
use std::time::Instant;

use parking_lot::MutexGuard;
use process::launch::link::Task;

use super::{GLANCE, Links, Miss, Outcome, PATIENCE, State};
use crate::census::{self, Process};

struct Pending<'process> {
    process: &'process Process,
    /// The link that its task went to.
    sent_to: Option<u64>,
    /// At the last glance it slept, and had no link.
    is_lost: bool,
}

impl Links {
    /// Gives `processes` a task, all at once, and waits for those that are starting too. One that
    /// ends meanwhile, or only borrows its parent's memory, has no outcome.
    pub(crate) fn ask(&self, processes: &[Process], task: Task) -> HashMap<u32, Outcome> {
        let mut state = self.state.lock();
        state.last_serial += 1;
        let (serial, start) = (state.last_serial, Instant::now());
        state.answers.insert(serial, Vec::new());
        let waiting = |process| Pending {
            process,
            sent_to: None,
            is_lost: false,
        };
        let mut pending = HashMap::from_iter(processes.iter().map(|p| (p.id, waiting(p))));
        let mut outcomes = HashMap::new();
        let mut next_glance = start;
        while !pending.is_empty() {
            if Instant::now() >= next_glance {
                let is_late = start.elapsed() > PATIENCE;
                self.glance(&mut state, &mut pending, &mut outcomes, is_late);
                for (id, Pending { sent_to, .. }) in &mut pending {
                    let key = state.latest.get(id).copied();
                    if let Some(key) = key.filter(|&key| sent_to.replace(key) != Some(key)) {
                        let device = state.device.as_ref();
                        let device = device.filter(|_| matches!(task, Task::Unlock(_)));
                        state.links[&key].send(serial, task, device);
                    }
                }
                next_glance = Instant::now() + GLANCE;
            } else {
                self.has_news.wait_until(&mut state, next_glance);
            }
            let answers = state.answers.insert(serial, Vec::new());
            for (id, outcome) in answers.into_iter().flatten() {
                pending.remove(&id);
                outcomes.insert(id, outcome);
            }
        }
        state.answers.remove(&serial);
        outcomes
    }

    /// Gives up on those that have ended, or will not answer.
    fn glance(
        &self,
        state: &mut MutexGuard<State>,
        pending: &mut HashMap<u32, Pending>,
        outcomes: &mut HashMap<u32, Outcome>,
        is_late: bool,
    ) {
        let look = |(&id, pending): (&u32, &Pending)| (id, Look::at(pending.process));
        let looks: Vec<_> = MutexGuard::unlocked(state, || pending.iter().map(look).collect());
        // A pager that was seen asleep has connected by now, if it ever will.
        let _ = self.take_in(state);
        for (id, look) in looks {
            let has_link = state.latest.contains_key(&id);
            // Once is not enough, for it may have ended or been replaced since it was seen.
            let is_lost = !has_link && matches!(look, Look::Asleep(_));
            let was_lost = pending
                .get_mut(&id)
                .is_some_and(|p| replace(&mut p.is_lost, is_lost));
            let miss = match (look, has_link) {
                (Look::Gone, _) => None,
                (Look::Stopped, _) => Some(Miss::Stopped),
                (_, true) if is_late => Some(Miss::Silent),
                (Look::Asleep(miss), false) if was_lost => Some(miss),
                (Look::MayBeStarting(miss), false) if is_late => Some(miss),
                _ => continue,
            };
            pending.remove(&id);
            outcomes.extend(miss.map(|miss| (id, Err(miss))));
        }
    }
}

/// How a process seems, with the reason to give if it has no link.
enum Look {
    /// It has no memory of its own.
    Gone,
    Stopped,
    Asleep(Miss),
    MayBeStarting(Miss),
}

impl Look {
    fn at(process: &Process) -> Self {
        let threads = process.threads();
        let pager = threads.iter().find(|thread| thread.is_a_pager());
        // Its pager is then about to start.
        let has_the_library = || {
            let maps = census::read(process.folder().join("maps"));
            maps.is_ok_and(|maps| maps.contains(process::launch::LIBRARY_PREFIX))
        };
        if !process.is_still_there() || process.borrows_memory() {
            Self::Gone
        } else if let Some(pager) = pager {
            match (pager.is_stopped(), pager.is_busy()) {
                (true, _) => Self::Stopped,
                (_, true) => Self::MayBeStarting(Miss::NoLink),
                _ => Self::Asleep(Miss::NoLink),
            }
        } else if threads.is_empty() || threads.iter().any(Process::is_busy) || has_the_library() {
            Self::MayBeStarting(Miss::NoPager)
        } else {
            Self::Asleep(Miss::NoPager)
        }
    }
}
