//! Acts on every process of the program. An action that misses one fails, and names it.

use memory_backend::{ClearRange, ResizeError, min_clear_pages};
use process::launch::link::Task;

use crate::census::Process;
use crate::error::ActionError;
use crate::links::Miss;
use crate::program::Program;

/// Refuses a Clear that is too small for a process.
pub fn check_size(pages: ClearRange) -> Result<(), ResizeError> {
    let (pages, min) = (pages.least(), min_clear_pages(1));
    if pages < min {
        return Err(ResizeError::TooSmall { pages, min });
    }
    Ok(())
}

impl Program {
    /// Returns those that did not do the task.
    pub(crate) fn ask(&self, processes: Vec<Process>, task: Task) -> Vec<(Process, Miss)> {
        let mut outcomes = self.links.ask(&processes, task);
        let miss_of = |it: Process| Some((outcomes.remove(&it.id)?.err()?, it));
        let missed = processes.into_iter().filter_map(miss_of);
        missed.map(|(miss, process)| (process, miss)).collect()
    }

    /// `result` says what has come of it if a process is missed.
    pub(crate) fn on_all(&self, task: Task, result: &'static str) -> Result<(), ActionError> {
        // What a lock has missed can still be sealed.
        let is_refused = match task {
            Task::Seal => self.is_all_locked()?,
            _ => self.has_a_lock(),
        };
        if is_refused {
            return Err(memory_backend::ActionError::Locked.into());
        }
        ActionError::unless_none(result, self.ask(self.processes()?, task))
    }

    /// For every pager, without waiting for any.
    pub(crate) fn set_size(&self, pages: ClearRange) {
        if self.links.set_clear_pages(pages) != pages {
            self.links.tell_all(Task::Resize(pages));
        }
    }

    pub(crate) fn resize_all(&self, pages: ClearRange) -> Result<(), ActionError> {
        const UNCHANGED: &str = "Clear keeps its size";
        check_size(pages)?;
        let _alone = self.resizing.lock();
        self.on_all(Task::Status, UNCHANGED)?;
        let before = self.links.set_clear_pages(pages);
        let result = self.on_all(Task::Resize(pages), UNCHANGED);
        result.inspect_err(|_| self.set_size(before))
    }
}
