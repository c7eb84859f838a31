//! The program as its life cycle and the routes see it.

use std::sync::Arc;
use std::time::Duration;

use control::{Attempt, Failure, Lifecycle, Reply, Report, Routes, Subject, read_body};
use memory_backend::{Advice, ClearRange, Custody, KeyRoot, Secret, WipedBy};
use process::launch::link::Task;

use crate::census::Process;
use crate::error::ActionError;
use crate::program::{Admission, Application, Program};

/// The route by which a later `cryptvmm exec` joins.
pub(crate) const JOIN: &str = "/clear/commands";

#[derive(Debug, thiserror::Error)]
enum NotJoined {
    #[error("the command that has this socket is still running")]
    Running,
    #[error("the program is locked")]
    Locked,
    #[error("there is no such process")]
    NoProcess,
}

pub(crate) struct Api {
    pub(crate) program: Arc<Program>,
    pub(crate) life: Lifecycle,
}

impl Routes for Api {
    fn target(&self) -> Result<Lifecycle, Failure> {
        Ok(self.life.clone())
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Failure> {
        if (method, path) != ("PUT", JOIN) {
            return self.life.answer(method, path, body);
        }
        let admission = self.program.join(&read_body(body)?)?;
        Ok(Reply::Json(serde_json::json!(admission)))
    }
}

impl Program {
    /// `None` if its settings are not this server's.
    fn join(&self, application: &Application) -> Result<Option<Admission>, NotJoined> {
        let mut command = self.command.lock();
        if command.as_ref().is_none_or(Process::is_still_there) {
            return Err(NotJoined::Running);
        } else if self.has_a_lock() {
            return Err(NotJoined::Locked);
        } else if application.keys() != self.first.keys() {
            return Ok(None);
        }
        *command = Some(Process::with_id(application.process).ok_or(NotJoined::NoProcess)?);
        self.set_size(application.clear_pages);
        Ok(Some(self.admission()))
    }
}

impl Subject for Program {
    fn name(&self) -> &'static str {
        "program"
    }

    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        self.lock_all(attempt)
    }

    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure> {
        Ok(self.unlock_all(keys)?)
    }

    fn wipe(&self) -> Result<(), Failure> {
        Ok(self.wipe_all()?)
    }

    /// The server has no stderr, so it goes into the status.
    fn complain(&self, line: String) {
        self.links.complain(line);
    }

    fn report(&self) -> Result<Report, Failure> {
        let (stats, program) = self.status().map_err(ActionError::from)?;
        // Without the module a pager's pipes may be full, which it does not report.
        let has_module = self.first.key_root == KeyRoot::Cpu;
        let custody = Custody {
            wiped_by: if has_module {
                WipedBy::Module
            } else {
                WipedBy::Wiper
            },
            held_in_place: has_module,
        };
        let mut report = Report::new(stats, self.first.key_root.clone(), custody);
        report.clear.locked = self.is_all_locked().unwrap_or(false) && program.resident_total == 0;
        report.program = Some(program);
        Ok(report)
    }

    fn resize(&self, pages: ClearRange) -> Result<(), Failure> {
        Ok(self.resize_all(pages)?)
    }

    fn seal(&self) -> Result<(), Failure> {
        Ok(self.on_all(Task::Seal, "not everything is sealed")?)
    }

    fn rekey(&self) -> Result<(), Failure> {
        Ok(self.on_all(Task::Rekey, "not every key is new")?)
    }

    fn advise(&self, period: Duration) -> Result<Advice, Failure> {
        Ok(self.advice(period)?)
    }
}
