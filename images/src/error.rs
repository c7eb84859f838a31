//! What can go wrong in building an image.

use std::io;
use std::path::{Path, PathBuf};

/// Why an image was not built.
#[derive(Debug, thiserror::Error)]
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
    /// The files that were given are more than one kernel.
    #[error("--linux found several kernels. Give a folder that has one.")]
    SeveralKernels,
    /// There is no place for the cache.
    #[error("no folder for the image cache: set HOME or CRYPTVMM_CACHE")]
    NoCache,
}

/// Names the file that an I/O error is about.
pub trait At<T> {
    /// The same result, whose error names `path`.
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
