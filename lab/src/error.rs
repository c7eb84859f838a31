//! What can go wrong in running the lab.

use std::io;
use std::time::Duration;

/// Why a command did not run to its end.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of the lab's files or programs failed.
    #[error(transparent)]
    Image(#[from] images::Error),
    /// The settings make no sense.
    #[error("{0}")]
    Usage(&'static str),
    /// The emulated host itself crashed or froze.
    #[error("the lab died: {reason}{}", if console.is_empty() { "" } else { ". Its last words:\n" }.to_owned() + console)]
    Died {
        /// How that showed.
        reason: &'static str,
        /// Whether the command had started.
        started: bool,
        /// The end of the lab kernel's console and of the emulator's messages.
        console: String,
    },
    /// The lab was alive, but the command did not end in time.
    #[error("the command was still running in the lab after {} s", .0.as_secs())]
    Deadline(Duration),
    /// The command's output could not be passed on.
    #[error("cannot pass on the command's output: {0}")]
    Output(io::Error),
}
