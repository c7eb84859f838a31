//! The file `NAME.partial`, in which a disk is made. It is marked as unfinished until it is whole.
//!
//! Until it has its name it also has the sticky bit, by which the next try knows that it may remove it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use luks::UNFINISHED;
use parking_lot::Mutex;
use tempfile::{PathPersistError, TempPath};
use virtio_devices::block::Disk;
use xattr::FileExt as _;

use super::CommandError;

const PIECE: usize = 64 << 10;

const STICKY: u32 = 0o1000;

/// Ends a command from any thread.
#[derive(Clone, Default)]
pub struct Canceller(Arc<Mutex<Option<TempPath>>>, Arc<OnceLock<()>>);

impl Canceller {
    /// Makes the command fail soon, which wipes its keys and removes its draft.
    pub fn ask_to_stop(&self) {
        self.1.get_or_init(|| ());
    }

    /// Returns once that has been asked.
    pub fn wait(&self) {
        self.1.wait();
    }

    /// For one that does not: removes the draft, and calls `exit` before the command can take another step.
    pub fn cancel(&self, exit: impl FnOnce()) {
        let mut draft = self.0.lock();
        *draft = None;
        exit();
    }

    pub(super) fn check(&self) -> Result<(), CommandError> {
        self.1
            .get()
            .map_or(Ok(()), |()| Err(CommandError::Cancelled))
    }
}

/// Dropping it removes it.
pub(super) struct Draft {
    pub(super) file: File,
    name: Canceller,
    target: PathBuf,
}

impl Draft {
    pub(super) fn new(target: &Path, canceller: &Canceller) -> Result<Self, CommandError> {
        let at = |error: io::Error| CommandError::Write(target.into(), error);
        let target = std::path::absolute(target).map_err(at)?;
        let mut prefix = target.clone().into_os_string();
        prefix.push(".partial");
        let path = PathBuf::from(prefix);

        let mut name = canceller.0.lock();
        remove_if_abandoned(&path);
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(path.file_name().unwrap_or_default())
            .permissions(Permissions::from_mode(STICKY | 0o600))
            .rand_bytes(0);
        let draft = builder.tempfile_in(folder_of(&path));
        let draft = draft.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => CommandError::Exists(path),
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

    /// The same file, `len` bytes long, to be written past the host's cache.
    pub(super) fn as_disk(&self, len: u64) -> Result<Disk, CommandError> {
        let path = self.name.0.lock().as_deref().map(Path::to_owned);
        let path = path.ok_or(CommandError::Cancelled)?;
        let file = self
            .file
            .set_len(len)
            .and_then(|()| File::options().read(true).write(true).open(path));
        let file = file.map_err(|error| CommandError::Write(self.target.clone(), error))?;
        Ok(Disk::in_file(file, &self.target)?)
    }

    /// Puts `header` in place of the mark, and gives the file its name. Its data must be durable.
    pub(super) fn finish(self, header: &[u8]) -> Result<(), CommandError> {
        let done = self.publish(header, |path, target| path.persist_noclobber(target));
        done.map_err(|error| CommandError::Write(self.target.clone(), error))
    }

    /// The same, in the place of the `earlier` file. It gets that one's owner, mode and attributes.
    pub(super) fn replace(self, earlier: &File, header: &[u8]) -> Result<(), CommandError> {
        let attempt = || {
            let about = earlier.metadata()?;
            fchown(&self.file, Some(about.uid()), Some(about.gid()))?;
            for name in earlier.list_xattr().into_iter().flatten() {
                let value = earlier.get_xattr(&name)?.unwrap_or_default();
                self.file.set_xattr(name, &value)?;
            }
            self.file
                .set_permissions(Permissions::from_mode(STICKY | about.mode()))?;
            self.publish(header, |path, target| path.persist(target))
        };
        attempt().map_err(|error| CommandError::Write(self.target.clone(), error))
    }

    fn publish(
        &self,
        header: &[u8],
        rename: fn(TempPath, &Path) -> Result<(), PathPersistError>,
    ) -> io::Result<()> {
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
        rename(path, &self.target)?;
        // Not every file system has modes.
        let _ = self
            .file
            .set_permissions(Permissions::from_mode(self.file.metadata()?.mode() & 0o777));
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
        && let Ok(about) = file.metadata()
        && (about.mode() & STICKY != 0
            || file.read_exact(&mut start).is_ok() && start == UNFINISHED)
        && Some(about.ino()) == inode()
    {
        let _ = fs::remove_file(path);
    }
}
