//! Acts on every process of the program. An action that misses one fails, and names it.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use control::{Clear, KeyAction, Report};
use memory_backend::{Advice, ResizeError, Stats, WipedBy, min_clear_pages};
use process::launch::link::Task;

use crate::census::Process;
use crate::links::Miss;
use crate::program::Program;

/// The most processes that an error names.
const NAMED: usize = 20;
/// How often a lock looks for new processes. Only one that it has missed can keep starting them.
const ROUNDS: usize = 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ActionError {
    #[error("cannot list the program's processes: {0}")]
    Census(#[from] io::Error),
    #[error(transparent)]
    Size(#[from] ResizeError),
    #[error(transparent)]
    Memory(#[from] memory_backend::ActionError),
    #[error(transparent)]
    Advice(#[from] memory_backend::AdviceError),
    #[error("the program was started without --lock-to, so nobody could unlock it")]
    NoRecipient,
    #[error("the program was started without --lock-unless-pinged")]
    NoDeadline,
    #[error("the program is not locked")]
    NotLocked,
    #[error("cannot make the key of the lock: {0}")]
    Key(io::Error),
    #[error(transparent)]
    Wrap(#[from] control::WrapError),
    #[error("it has ended, but a wiper has not finished: Clear and the keys may still be in RAM")]
    WiperIsStuck,
    #[error("{result}, for {}", list(missed))]
    Missed {
        result: &'static str,
        missed: Vec<(Process, Miss)>,
    },
}

impl ActionError {
    /// `result` says what has come of an action that has `missed` some.
    pub(crate) fn unless_none(
        result: &'static str,
        missed: Vec<(Process, Miss)>,
    ) -> Result<(), Self> {
        match missed.is_empty() {
            true => Ok(()),
            false => Err(Self::Missed { result, missed }),
        }
    }
}

#[derive(Default)]
pub(crate) struct Reached {
    /// The links of the pagers that have done their task.
    pub(crate) links: HashSet<u64>,
    pub(crate) missed: Vec<(Process, Miss)>,
}

fn list(missed: &[(Process, Miss)]) -> String {
    let mut names = Vec::from_iter(
        missed
            .iter()
            .take(NAMED)
            .map(|(p, miss)| format!("{p} {miss}")),
    );
    if missed.len() > NAMED {
        names.push(format!("{} more were missed", missed.len() - NAMED));
    }
    names.join("; ")
}

impl Program {
    /// Returns those that did not do the task.
    pub(crate) fn ask(&self, processes: Vec<Process>, task: Task) -> Vec<(Process, Miss)> {
        let mut outcomes = self.links.ask(&processes, task);
        let miss_of = |process: Process| {
            outcomes
                .remove(&process.id)?
                .err()
                .map(|miss| (process, miss))
        };
        processes.into_iter().filter_map(miss_of).collect()
    }

    /// Gives all a task that stops them, and then those that they had just started.
    pub(crate) fn reach_all(&self, task: Task) -> io::Result<Reached> {
        let mut reached = Reached::default();
        for round in 1.. {
            let mut new = self.processes()?;
            new.retain(|process| {
                let has_done_it = self
                    .links
                    .key_of(process.id)
                    .is_some_and(|key| reached.links.contains(&key));
                !has_done_it
                    && !process.borrows_memory()
                    && reached
                        .missed
                        .iter()
                        .all(|(other, _)| other.id != process.id)
            });
            if new.is_empty() || round > ROUNDS {
                reached
                    .missed
                    .extend(new.into_iter().map(|process| (process, Miss::Silent)));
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

    /// `result` says what has come of it if a process is missed.
    fn on_all(&self, task: Task, result: &'static str) -> Result<(), ActionError> {
        // What a lock has missed can still be sealed.
        let is_refused = match task {
            Task::Seal => self.is_all_locked()?,
            _ => self.wrapped().is_some(),
        };
        if is_refused {
            return Err(memory_backend::ActionError::Locked.into());
        }
        ActionError::unless_none(result, self.ask(self.processes()?, task))
    }

    /// For every pager, without waiting for any.
    pub(crate) fn set_size(&self, pages: usize) {
        if self.links.set_clear_pages(pages) != pages {
            self.links.tell_all(Task::Resize(pages));
        }
    }

    fn resize_all(&self, pages: usize) -> Result<(), ActionError> {
        const UNCHANGED: &str = "Clear keeps its size";
        let min = min_clear_pages(1);
        if pages < min {
            return Err(ResizeError::TooSmall { pages, min }.into());
        }
        let _alone = self.resizing.lock();
        self.on_all(Task::Status, UNCHANGED)?;
        let before = self.links.set_clear_pages(pages);
        let result = self.on_all(Task::Resize(pages), UNCHANGED);
        result.inspect_err(|_| self.set_size(before))
    }
}

impl Clear for Program {
    fn stats(&self) -> Result<Stats, String> {
        let status = self
            .status()
            .map_err(|error| ActionError::from(error).to_string());
        status.map(|(stats, _)| stats)
    }

    fn report(&self) -> Result<Report, String> {
        let (stats, program) = self
            .status()
            .map_err(|error| ActionError::from(error).to_string())?;
        let is_all_locked = self.is_all_locked().unwrap_or(false);
        let locked = is_all_locked && program.resident_total == 0;
        let mut report = Report::new(stats, Some(program));
        (report.clear.can_lock, report.clear.locked) = (self.locking.is_some(), locked);
        report.clear.key_root = self.first.key_root;
        // Without the module a pager's pipes may be full, which it does not report.
        let has_module = self.first.key_root == control::KeyRoot::Cpu;
        report.clear.custody = memory_backend::Custody {
            wiped_by: if has_module {
                WipedBy::Module
            } else {
                WipedBy::Wiper
            },
            held_in_place: has_module,
        };
        Ok(report)
    }

    fn act(&self, action: KeyAction<'_>) -> Result<(), String> {
        let result = match action {
            KeyAction::Rekey => self.on_all(Task::Rekey, "not every key is new"),
            KeyAction::Lock => self.lock(),
            KeyAction::Unlock(key) => self.unlock(key),
            KeyAction::Ping => self.ping(),
            KeyAction::Wipe => self.wipe(),
            _ => return Err("a program does not have this action".into()),
        };
        result.map_err(|error| error.to_string())
    }

    fn advise(&self, period: Duration) -> Result<Advice, String> {
        self.advice(period).map_err(|error| error.to_string())
    }

    fn wrapped_key(&self) -> Option<String> {
        self.wrapped()
    }

    fn resize(&self, pages: usize) -> Result<(), String> {
        self.resize_all(pages).map_err(|error| error.to_string())
    }

    fn seal(&self) -> Result<(), String> {
        let result = self.on_all(Task::Seal, "not everything is sealed");
        result.map_err(|error| error.to_string())
    }
}
