//! Wipes and ends all the processes of a program.

use std::time::Instant;

use process::launch::link::Task;

use crate::error::ActionError;
use crate::links::{GLANCE, Miss, PATIENCE};
use crate::program::Program;

impl Program {
    /// A process that does not obey is killed, and its wiper does the work. One with no wiper is
    /// killed too, and named.
    pub(crate) fn wipe_all(&self) -> Result<(), ActionError> {
        let _the_server_stays = self.wiping.lock();
        let (mut unwiped, start) = (Vec::new(), Instant::now());
        loop {
            let mut processes = self.processes()?;
            if processes.is_empty() && !self.has_wipers()? {
                return ActionError::unless_none(
                    "it has ended, but not everything is wiped",
                    unwiped,
                );
            } else if start.elapsed() > 3 * PATIENCE {
                let left = processes.into_iter().map(|process| (process, Miss::Silent));
                let result = "it has not ended, and some of its Clear and keys are still in RAM";
                return ActionError::unless_none(result, left.collect())
                    .and(Err(ActionError::WiperIsStuck));
            }
            // Their parents' pagers wipe for them, and they must not start a program afterwards.
            processes.retain(|process| !(process.borrows_memory() && process.kill()));
            for (process, miss) in self.ask(processes, Task::Wipe) {
                let has_wiper = process.threads().iter().any(|thread| thread.is_a_pager());
                if process.kill()
                    && !has_wiper
                    && unwiped.iter().all(|(other, _)| other.id != process.id)
                {
                    unwiped.push((process, miss));
                }
            }
            std::thread::sleep(GLANCE);
        }
    }
}
