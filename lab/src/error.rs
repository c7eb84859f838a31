//! What can go wrong in building an image or running the lab.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Why an image was not built, or a command did not run to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder could not be used.
    #[error("{}: {cause}", path.display())]
    File {
        /// Which one.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// A program could not be run, or failed.
    #[error("{program} failed: {detail}")]
    Tool {
        /// Which one.
        program: String,
        /// What it said.
        detail: String,
    },
    /// The package manager has nothing suitable.
    #[error(
        "apt offers no {0}. Images are made from the packages of Debian 12 or later: check the \
         apt sources and the network"
    )]
    NoPackage(String),
    /// The files that were given are not a whole kernel.
    #[error(
        "{} lacks {}. The lab needs a kernel with its modules: if they come in several packages, \
         give a folder that has them all",
        .0.display(), .1
    )]
    NoKernel(PathBuf, String),
    /// There is no place for the cache.
    #[error("no folder for the image cache: set HOME or CRYPTVMM_CACHE")]
    NoCache,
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

/// Names the file that an I/O error is about.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|cause| Error::File {
            path: path.as_ref().into(),
            cause,
        })
    }
}
