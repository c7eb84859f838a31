//! What the routes need from the owner of the memory.

use std::sync::Arc;
use std::time::Duration;

use memory_backend::{EncryptedMemory, Stats};

use crate::Report;

const MAX_BODY: usize = 16 << 10;

/// The user of a memory, which must stand still while that is locked. Errors are for people.
pub trait Machine: Send + Sync {
    /// Whether a lock has anybody to wrap its key to.
    fn can_lock(&self) -> bool;

    /// The key of the lock as an armoured age file, if the machine is locked.
    fn wrapped_key(&self) -> Option<String>;

    /// Whether a file that opens its disks is still on the host. No lock removes that.
    fn has_key_file(&self) -> bool {
        false
    }

    /// Locks, unless it is locked already.
    fn lock(&self) -> Result<(), String>;

    /// Resumes, given the key of the lock.
    fn unlock(&self, key: &[u8]) -> Result<(), String>;

    /// Puts off the automatic lock.
    fn ping(&self) -> Result<(), String>;

    /// Returns once the keys and Clear are gone, or says what is left. The machine ends either way.
    fn wipe(&self) -> Result<(), String>;
}

/// A Clear that other processes keep. Each method may wait. Errors are for people.
pub trait Clear: Send + Sync {
    /// Reads the counters.
    fn stats(&self) -> Result<Stats, String>;

    /// The same, with all else that is known.
    fn report(&self) -> Result<Report, String> {
        self.stats().map(|stats| Report::new(stats, None))
    }

    /// Returns once the new bound holds.
    fn resize(&self, pages: usize) -> Result<(), String>;

    /// Empties it.
    fn seal(&self) -> Result<(), String>;

    /// Does any other action. By default all are refused.
    fn act(&self, _action: KeyAction<'_>) -> Result<(), String> {
        Err(ONLY_A_CLEAR.into())
    }

    /// Watches for `period`, and predicts what other sizes would cost. By default it refuses.
    fn advise(&self, _period: Duration) -> Result<memory_backend::Advice, String> {
        Err(ONLY_A_CLEAR.into())
    }

    /// The key of the lock as an armoured age file, while any process may be locked.
    fn wrapped_key(&self) -> Option<String> {
        None
    }
}

const ONLY_A_CLEAR: &str = "this memory has only a status, a resize and a seal";

/// An action on the keys of a [`Clear`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum KeyAction<'key> {
    /// Replace every section key.
    Rekey,
    /// Lock.
    Lock,
    /// Unlock, with the key of the lock.
    Unlock(&'key [u8]),
    /// Put off the automatic lock.
    Ping,
    /// Destroy the keys and Clear, and end.
    Wipe,
}

/// All that a server answers for. Errors are for people, and become a 400.
pub trait Routes: Send + Sync {
    /// What the `/clear` routes act on. It must not wait.
    fn target(&self) -> Result<Target, String>;

    /// Answers any other request, on a thread of its own.
    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, String>;

    /// The most bytes in a body.
    fn max_body(&self) -> usize {
        MAX_BODY
    }

    /// Whether the requests or replies at `path` hold secrets. Their connection then ends with the
    /// reply, which frees its buffers.
    fn holds_secrets(&self, _path: &str) -> bool {
        false
    }
}

/// A success.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reply {
    /// 204.
    Done,
    /// 200, with JSON.
    Json(serde_json::Value),
    /// 200, with Prometheus' text format.
    Prometheus(String),
}

/// What the `/clear` routes act on. As [`Routes`], it has no others.
#[derive(Clone)]
pub struct Target(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    Here(Here),
    Elsewhere(Arc<dyn Clear>),
}

#[derive(Clone)]
pub(crate) struct Here {
    pub(crate) memory: Option<Arc<EncryptedMemory>>,
    pub(crate) machine: Arc<dyn Machine>,
}

impl Target {
    /// With no `memory`, requests are told that encryption is off.
    pub fn new(memory: Option<Arc<EncryptedMemory>>, machine: Arc<dyn Machine>) -> Self {
        Self(Place::Here(Here { memory, machine }))
    }

    /// One whose memory is in other processes.
    pub fn elsewhere(clear: Arc<dyn Clear>) -> Self {
        Self(Place::Elsewhere(clear))
    }
}

impl Routes for Target {
    fn target(&self) -> Result<Target, String> {
        Ok(self.clone())
    }

    fn answer(&self, method: &str, path: &str, _: &[u8]) -> Result<Reply, String> {
        Err(format!(
            "there is no {method} {path}: the routes are under /clear"
        ))
    }
}
