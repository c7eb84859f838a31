//! Acts on every process of the program. An action that misses one fails, and names it.

use std::io;

use control::{Clear, ProgramStatus};
use memory_backend::{ResizeError, Stats, min_clear_pages};
use process::launch::link::Order;
use process::launch::tasks::Task;

use crate::census::Process;
use crate::links::Miss;
use crate::program::Program;

/// The most processes that an error names.
const NAMED: usize = 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ActionError {
    #[error("cannot list the program's processes: {0}")]
    Census(#[from] io::Error),
    #[error(transparent)]
    Size(#[from] ResizeError),
    #[error("{result}, for {}", list(missed))]
    Missed {
        result: &'static str,
        missed: Vec<(Process, Miss)>,
    },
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
    /// `result` says what has come of it if a process is missed.
    fn on_all(&self, task: Task, result: &'static str) -> Result<(), ActionError> {
        let processes = self.processes()?;
        let mut outcomes = self.links.ask(&processes, task);
        let miss_of = |process: Process| outcomes.remove(&process.id)?.err().map(|m| (process, m));
        let missed: Vec<_> = processes.into_iter().filter_map(miss_of).collect();
        match missed.is_empty() {
            true => Ok(()),
            false => Err(ActionError::Missed { result, missed }),
        }
    }

    /// For every pager, without waiting for any.
    pub(crate) fn set_size(&self, pages: usize) {
        if self.links.set_clear_pages(pages) != pages {
            self.links.tell_all(Task::Order(Order::Resize(pages)));
        }
    }

    fn resize_all(&self, pages: usize) -> Result<(), ActionError> {
        const UNCHANGED: &str = "Clear keeps its size";
        let min = min_clear_pages(1);
        if pages < min {
            return Err(ResizeError::TooSmall { pages, min }.into());
        }
        let _alone = self.resizing.lock();
        self.on_all(Task::Order(Order::Status), UNCHANGED)?;
        let before = self.links.set_clear_pages(pages);
        let result = self.on_all(Task::Order(Order::Resize(pages)), UNCHANGED);
        result.inspect_err(|_| self.set_size(before))
    }
}

impl Clear for Program {
    fn stats(&self) -> Result<Stats, String> {
        self.report().map(|(stats, _)| stats)
    }

    fn report(&self) -> Result<(Stats, Option<ProgramStatus>), String> {
        let (stats, program) = self
            .status()
            .map_err(|error| ActionError::from(error).to_string())?;
        Ok((stats, Some(program)))
    }

    fn resize(&self, pages: usize) -> Result<(), String> {
        self.resize_all(pages).map_err(|error| error.to_string())
    }

    fn seal(&self) -> Result<(), String> {
        let result = self.on_all(Task::Order(Order::Seal), "not everything is sealed");
        result.map_err(|error| error.to_string())
    }
}
