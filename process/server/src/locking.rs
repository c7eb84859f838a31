//! Locks and unlocks the processes of a program, each under the key of the attempt that reaches it.

use std::collections::HashSet;
use std::io;

use control::{Attempt, Failure};
use memory_backend::Secret;
use memory_backend::host::open_key_device;
use process::launch::link::{Answer, Task};

use crate::census::Process;
use crate::error::ActionError;
use crate::links::{Miss, Outcome};
use crate::program::Program;

/// How often a lock looks for new processes. Only one that it has missed can keep starting them.
const ROUNDS: usize = 20;

#[derive(Default)]
struct Reached {
    /// The links of the pagers that have done their task.
    links: HashSet<u64>,
    missed: Vec<(Process, Miss)>,
}

impl Program {
    /// `work` gets the number under which the pagers find `key`.
    fn offer<T>(&self, key: &[u8], work: impl FnOnce(u64) -> T) -> T {
        let (page, last) = &mut *self.key_page.lock();
        *last += 1;
        page.offer(*last, key, || work(*last))
    }

    pub(crate) fn is_known_to_be_locked(&self, process: &Process) -> bool {
        let (link, locked) = (self.links.key_of(process.id), self.locked.lock());
        link.zip(locked.as_ref())
            .is_some_and(|(link, locked)| locked.contains(&link))
    }

    pub(crate) fn is_all_locked(&self) -> io::Result<bool> {
        if !self.has_a_lock() {
            return Ok(false);
        }
        let others = self.ask_the_others()?;
        Ok(others
            .iter()
            .all(|(_, answer)| *answer == Ok(Answer::IsLocked)))
    }

    /// How it stands with the processes that are not known to be locked.
    fn ask_the_others(&self) -> io::Result<Vec<(Process, Outcome)>> {
        let mut others = self.processes()?;
        others.retain(|process| !self.is_known_to_be_locked(process));
        let mut answers = self.links.ask(&others, Task::FinishLock);
        let with_answer = |process: Process| answers.remove(&process.id).map(|it| (process, it));
        Ok(others.into_iter().filter_map(with_answer).collect())
    }

    pub(crate) fn lock_all(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        let others = (!attempt.is_first()).then(|| self.ask_the_others());
        let needs_a_key = |(_, answer): &(Process, Outcome)| *answer == Ok(Answer::NeedsAKey);
        let mut missed: Vec<_> = match others.transpose().map_err(ActionError::from)? {
            // Each key is kept until the unlock, so none is made that no process would take.
            Some(others) if !others.iter().any(needs_a_key) => {
                let miss = |(process, answer): (_, Outcome)| Some((process, answer.err()?));
                others.into_iter().filter_map(miss).collect()
            }
            _ => {
                // A census that fails may come after some were locked, so the key is kept even then.
                let reached = attempt.seal(|key| {
                    self.locked.lock().get_or_insert_default();
                    self.links.hold_newcomers(true);
                    Ok(self.offer(key.expose(), |it| self.reach_all(Task::Lock(it))))
                })?;
                let Reached { links, missed } = reached.map_err(ActionError::from)?;
                self.locked.lock().get_or_insert_default().extend(links);
                missed
            }
        };
        // One that was locked by an earlier attempt may have been stopped since.
        missed.retain(|(process, _)| !self.is_known_to_be_locked(process));
        Ok(ActionError::unless_none(
            "not everything is locked",
            missed,
        )?)
    }

    /// Gives all a task that stops them, and then those that they had just started.
    fn reach_all(&self, task: Task) -> io::Result<Reached> {
        let mut reached = Reached::default();
        for round in 1.. {
            let mut new = self.processes()?;
            new.retain(|process| {
                let link = self.links.key_of(process.id);
                let has_done_it = link.is_some_and(|link| reached.links.contains(&link));
                let is_missed = reached.missed.iter().any(|(it, _)| it.id == process.id);
                !has_done_it && !is_missed && !process.borrows_memory()
            });
            if new.is_empty() || round > ROUNDS {
                let silent = new.into_iter().map(|process| (process, Miss::Silent));
                reached.missed.extend(silent);
                break;
            }
            // From before the task, so that a link that an `exec` brings is asked in the next round.
            let keys = Vec::from_iter(new.iter().map(|process| self.links.key_of(process.id)));
            let mut outcomes = self.links.ask(&new, task);
            for (process, key) in new.into_iter().zip(keys) {
                match outcomes.remove(&process.id) {
                    Some(Ok(_)) => reached.links.extend(key),
                    Some(Err(miss)) => reached.missed.push((process, miss)),
                    None => {}
                }
            }
        }
        Ok(reached)
    }

    pub(crate) fn unlock_all(&self, keys: &[Secret]) -> Result<(), ActionError> {
        // One that does not answer may yet unlock, so none counts as locked unless it says so.
        *self.locked.lock() = Some(HashSet::new());
        self.links.hold_newcomers(false);
        let mut processes = self.linked_processes()?;
        // A pager has closed the key module's device, and its sandbox may let it open none.
        let _lent = self
            .links
            .lend_with_unlocks(open_key_device().ok().map(Into::into));

        let (mut missed, mut refusers) = (Vec::new(), Vec::new());
        for key in keys {
            let all = self.offer(key, |it| self.ask(processes, Task::Unlock(it)));
            let has_answered = |(_, miss): &(Process, Miss)| matches!(miss, Miss::Failed(_));
            let unreached: Vec<_>;
            (refusers, unreached) = all.into_iter().partition(has_answered);
            missed.extend(unreached);
            processes = Vec::from_iter(refusers.iter().map(|(process, _)| process.clone()));
        }
        missed.extend(refusers);
        ActionError::unless_none("not everything is unlocked", missed)?;
        *self.locked.lock() = None;
        Ok(())
    }
}
