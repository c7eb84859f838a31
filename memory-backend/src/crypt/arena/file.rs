//! An arena in a file. The host's page cache is its RAM tier, and spills it when RAM is short.
//!
//! The file is a page that says what it is, and then a page for each page of the memory. Nonces
//! and tags stay in RAM. It is read and written by system calls, not mapped, so that a failing
//! disk is an error and not a SIGBUS.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;

use crate::sys::file::{check_limit, reserve};
use crate::{PAGE_SIZE, SetupError};

const HEADER: &[u8] = b"cryptvmm arena: ciphertext whose keys ended with its VM. Safe to delete.\n";

pub(super) struct ArenaFile {
    file: File,
    path: PathBuf,
    removal: Once,
}

impl ArenaFile {
    /// Reserves the whole size, so that a disk too small is refused before anything runs.
    pub(super) fn create(path: &Path, pages: usize) -> Result<Self, SetupError> {
        let failed = |cause| SetupError::ArenaFile {
            path: path.into(),
            cause,
        };
        let arena = Self {
            file: claim(path).map_err(failed)?,
            path: fs::canonicalize(path).map_err(failed)?,
            removal: Once::new(),
        };
        arena.prepare(offset(pages)).map_err(|error| {
            let mib = (pages * PAGE_SIZE).div_ceil(1 << 20);
            let advice = format!("{error}. It needs {mib} MiB: make room, or choose another disk.");
            failed(io::Error::new(error.kind(), advice))
        })?;
        Ok(arena)
    }

    fn prepare(&self, len: u64) -> io::Result<()> {
        check_limit(len)?;
        // Not every file system has modes, and the file holds no secret.
        let _ = self.file.set_permissions(PermissionsExt::from_mode(0o600));
        self.file.set_len(0)?;
        self.file.write_all_at(HEADER, 0)?;
        reserve(&self.file, len)
    }

    pub(super) fn read(&self, page: usize, ciphertext: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(ciphertext, offset(page))
    }

    pub(super) fn write(&self, page: usize, ciphertext: &[u8]) -> io::Result<()> {
        self.file.write_all_at(ciphertext, offset(page))
    }

    pub(super) fn remove(&self) {
        // Once, for the name may have a new owner later. A file that stays is useless.
        self.removal.call_once(|| drop(fs::remove_file(&self.path)));
    }
}

impl Drop for ArenaFile {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Opens and locks a file that is new, empty, or the arena of a dead process.
fn claim(path: &Path) -> io::Result<File> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    let file = options.open(path)?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("it is in use by another VM"),
        TryLockError::Error(error) => error,
    })?;
    let mut start = [0; HEADER.len()];
    let len = file.read_at(&mut start, 0)?;
    if len > 0 && start != HEADER {
        let problem = "it exists and is not an arena, so it is left alone. Choose another name.";
        return Err(io::Error::other(problem));
    }
    Ok(file)
}

fn offset(page: usize) -> u64 {
    ((page + 1) * PAGE_SIZE) as u64
}
