//! Why a command failed. Engines look for "does not exist" and "container not running" in the text.

use std::fmt::Display;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No container has this id.
    #[error("container {0:?} does not exist")]
    Missing(String),
    /// The container has ended.
    #[error("container not running: {0} has stopped")]
    Stopped(String),
    /// The request is wrong, or asks for what a VM cannot give.
    #[error("{0}")]
    Refused(String),
    /// The host, the VM or the guest failed.
    #[error("{0}")]
    Failed(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Says what was being done.
pub(crate) trait During<T> {
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Failed(format!("cannot {action}: {cause}")))
    }
}

pub(crate) fn refuse<T>(reason: impl Display) -> Result<T> {
    Err(Error::Refused(reason.to_string()))
}

/// The guest's text, made fit for one line of a log or a terminal.
pub(crate) fn printable(text: impl Display) -> String {
    let tame = |c: char| if c.is_control() { '?' } else { c };
    text.to_string().chars().take(1000).map(tame).collect()
}
