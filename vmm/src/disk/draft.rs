//! The file `NAME.partial`, in which a disk is made. It is marked as unfinished until it is whole.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use luks::UNFINISHED;
use parking_lot::Mutex;
use tempfile::TempPath;

use super::CreateError;

const PIECE: usize = 64 << 10;

/// Removes an unfinished disk from any thread, for a process that is about to end.
#[derive(Clone, Default)]
pub struct Canceller(Arc<Mutex<Option<TempPath>>>);

impl Canceller {
    /// Removes the draft, and calls `exit` before the disk's making can take another step.
    pub fn cancel(&self, exit: impl FnOnce()) {
        let mut draft = self.0.lock();
        *draft = None;
        exit();
    }
}

/// Dropping it removes it.
pub(super) struct Draft {
    pub(super) file: File,
    name: Canceller,
    target: PathBuf,
}

impl Draft {
    pub(super) fn new(target: &Path, canceller: &Canceller) -> Result<Self, CreateError> {
        let at = |error: io::Error| CreateError::Write(target.into(), error);
        let target = std::path::absolute(target).map_err(at)?;
        let mut prefix = target.clone().into_os_string();
        prefix.push(".partial");
        let path = PathBuf::from(prefix);

        let mut name = canceller.0.lock();
        remove_if_abandoned(&path);
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(path.file_name().unwrap_or_default())
            .rand_bytes(0);
        let draft = builder.tempfile_in(folder_of(&path));
        let draft = draft.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => CreateError::Exists(path),
            _ => at(error),
        })?;
        let (file, path) = draft.into_parts();
        file.lock()
            .and_then(|()| file.write_all_at(UNFINISHED, 0))
            .map_err(at)?;
        *name = Some(path);
        Ok(Self {
            file,
            name: canceller.clone(),
            target,
        })
    }

    /// Puts `header` in place of the mark, and gives the file its name. Its data must be durable.
    pub(super) fn finish(self, header: &[u8]) -> io::Result<()> {
        // Most of it is zeros, which take no room as long as they are not written.
        let zeros = vec![0; PIECE];
        for (index, piece) in header.chunks(PIECE).enumerate().rev() {
            if *piece != zeros[..piece.len()] {
                self.file.write_all_at(piece, (index * PIECE) as u64)?;
            }
        }
        self.file.sync_all()?;
        let mut name = self.name.0.lock();
        let path = name.take().ok_or(io::ErrorKind::Interrupted)?;
        path.persist_noclobber(&self.target)?;
        File::open(folder_of(&self.target))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        *self.name.0.lock() = None;
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Removes a draft whose maker was killed. Whatever stays is then named as in the way.
fn remove_if_abandoned(path: &Path) {
    let inode = || {
        path.symlink_metadata()
            .ok()
            .filter(|it| it.is_file())
            .map(|it| it.ino())
    };
    let mut start = [0; UNFINISHED.len()];
    if inode().is_some()
        && let Ok(mut file) = File::options().read(true).write(true).open(path)
        && file.try_lock().is_ok()
        && file.read_exact(&mut start).is_ok()
        && start == UNFINISHED
        && file.metadata().is_ok_and(|it| Some(it.ino()) == inode())
    {
        let _ = fs::remove_file(path);
    }
}
