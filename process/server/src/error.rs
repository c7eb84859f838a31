//! Why there is no server, or an action failed. One that misses a process names it.

use std::io;

use control::SocketError;
use memory_backend::ResizeError;

use crate::census::Process;
use crate::links::Miss;

/// The most processes that an error names.
const NAMED: usize = 20;

/// Why there is no server.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API's socket cannot be made.
    #[error(transparent)]
    Socket(#[from] SocketError),
    /// The socket for pagers cannot be made.
    #[error("cannot listen for the program's processes: {0}")]
    Listen(io::Error),
    /// A lock would have nobody to wrap its key to.
    #[error("--lock-to: {0}")]
    Recipients(#[from] control::WrapError),
    /// The host's recipients cannot be read.
    #[error(transparent)]
    Host(#[from] control::LifecycleError),
    /// The server that has the socket would not do as this command asks.
    #[error("the server on this socket has other settings for the root or the lock")]
    OtherSettings,
    /// Some other system call failed.
    #[error("cannot serve the API: {0}")]
    System(#[from] io::Error),
}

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

fn list(missed: &[(Process, Miss)]) -> String {
    let name = |(process, miss): &(Process, Miss)| format!("{process} {miss}");
    let mut names = Vec::from_iter(missed.iter().take(NAMED).map(name));
    if missed.len() > NAMED {
        names.push(format!("{} more were missed", missed.len() - NAMED));
    }
    names.join("; ")
}
