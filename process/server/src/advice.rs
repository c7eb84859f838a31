//! Advice on the size of Clear, which is the same for all of a program's processes.

use std::time::{Duration, Instant};

use memory_backend::{Advice, AdviceError, Forecast, Seen, min_clear_pages};
use process::launch::link::{Answer, Task};

use crate::census::Process;
use crate::error::ActionError;
use crate::program::Program;

impl Program {
    /// Only the processes that live through all of the `period` count.
    pub(crate) fn advice(&self, period: Duration) -> Result<Advice, ActionError> {
        let _one_at_a_time = self.watching.try_lock().ok_or(AdviceError::Busy)?;
        let advice = self.study(&self.linked_processes()?, period);
        self.links.tell_all(Task::ForgetWatch);
        advice
    }

    fn study(&self, processes: &[Process], period: Duration) -> Result<Advice, ActionError> {
        let refuse_if_locked = || match self.has_a_lock() {
            true => Err(memory_backend::ActionError::Locked),
            false => Ok(()),
        };
        refuse_if_locked()?;
        let (now, start) = (self.status()?.0.pages, Instant::now());
        self.answers(processes, Task::Watch(period))?;
        std::thread::sleep(period);
        refuse_if_locked()?;
        let all = self.answers(processes, Task::StopWatching)?;
        let all = all.into_iter().filter_map(|answer| match answer {
            Answer::Seen(seen) => Some(seen),
            _ => None,
        });
        let largest = all.max_by_key(|seen| seen.pages);
        let seen: Seen = (largest.filter(|seen| seen.pages > 0)).ok_or(AdviceError::Idle)?;
        let sizes = [min_clear_pages(1), now];
        // The slowest process sets the pace of the work.
        Advice::of(seen, start.elapsed(), sizes, |pages| {
            let mut total = Forecast::new(pages, 0.0, 0.0);
            for answer in self.answers(processes, Task::Forecast(pages))? {
                if let Answer::Forecast(own) = answer {
                    total.faults_per_second += own.faults_per_second.round();
                    total.time_lost = total.time_lost.max(own.time_lost);
                }
            }
            Ok(total)
        })
    }

    fn answers(&self, processes: &[Process], task: Task) -> Result<Vec<Answer>, ActionError> {
        let (mut outcomes, mut answers) = (self.links.ask(processes, task), Vec::new());
        let mut missed = Vec::new();
        for process in processes {
            match outcomes.remove(&process.id) {
                Some(Ok(answer)) => answers.push(answer),
                Some(Err(miss)) => missed.push((process.clone(), miss)),
                None => {}
            }
        }
        ActionError::unless_none("there is no advice", missed).map(|()| answers)
    }
}
