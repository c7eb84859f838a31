//! What `GET /clear` adds for a program under `cryptvmm exec`.

use serde::{Deserialize, Serialize};

/// The plaintext of all of a program's processes, in pages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramStatus {
    /// In the Clears of all its processes.
    pub resident_total: usize,
    /// In RAM, and not ours to seal. Shared memory counts once.
    pub unprotected: usize,
    /// By rising id.
    pub processes: Vec<ProcessStatus>,
    /// The latest errors of its pagers, the oldest first.
    pub errors: Vec<String>,
}

/// The plaintext of one process, in pages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessStatus {
    /// Its id.
    pub pid: u32,
    /// Its name, as `ps -c` shows it.
    pub command: String,
    /// In its Clear.
    pub resident: usize,
    /// Not ours to seal, with all the shared memory that it uses.
    pub unprotected: usize,
    /// What that consists of, for people.
    pub why: String,
    /// Why its pager did not answer, if it did not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}
