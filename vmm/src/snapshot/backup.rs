//! A backup: a folder with a snapshot, and a copy of each disk from the same moment.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::SnapshotError;
use super::files::at;
use crate::config::{DiskConfig, Medium, VmConfig};

pub(crate) const SNAPSHOT: &str = "snapshot";
/// These two are followed by the number of the drive.
pub(crate) const DISK: &str = "disk";
pub(crate) const HEADER: &str = "header";
/// It exists once a guest has had the disks.
const USED: &str = "restored";

/// One that is whole.
pub struct Backup(PathBuf);

impl Backup {
    /// The one in this folder, if `path` is a folder.
    pub fn at(path: &Path) -> Option<Self> {
        path.is_dir().then(|| Self(path.into()))
    }

    /// Its snapshot's file.
    pub fn snapshot(&self) -> PathBuf {
        self.0.join(SNAPSHOT)
    }

    /// Gives the saved machine its copies of the disks.
    pub fn give_disks(&self, config: &mut VmConfig) {
        for (index, disk) in config.disks.iter_mut().enumerate() {
            disk.use_copy(self.0.join(format!("{DISK}{index}")));
            disk.header = disk
                .header
                .take()
                .map(|_| self.0.join(format!("{HEADER}{index}")));
        }
    }

    /// Call it just before the guest runs. If that is to write to the copies, they serve only once.
    pub fn use_up(&self, config: &VmConfig) -> Result<(), SnapshotError> {
        let is_written = |it: &DiskConfig| !it.read_only && it.medium == Medium::Path;
        if !config
            .disks
            .iter()
            .any(|it| is_written(it) && it.path.parent() == Some(&self.0))
        {
            return Ok(());
        }
        let made =
            File::create_new(self.0.join(USED)).and_then(|_| File::open(&self.0)?.sync_all());
        made.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => SnapshotError::UsedBackup(self.0.clone()),
            _ => at(&self.0)(error),
        })?;
        tracing::info!(
            "the guest writes to the disks in {}, so that backup cannot be restored again",
            self.0.display()
        );
        Ok(())
    }
}

/// The folder `NAME.partial`, in which one is made. Dropping it removes it.
pub(crate) struct Draft {
    path: PathBuf,
    target: PathBuf,
    /// Locked, so that it is not taken for one that was abandoned.
    folder: File,
}

impl Draft {
    pub(crate) fn new(target: &Path) -> Result<Self, SnapshotError> {
        let attempt = || {
            let name = target
                .file_name()
                .filter(|_| target.symlink_metadata().is_err());
            let mut name = name
                .ok_or(io::Error::other(
                    "it exists. Remove it, or choose another name.",
                ))?
                .to_owned();
            name.push(".partial");
            let path = target.with_file_name(name);
            if let Ok(folder) = File::open(&path)
                && folder.try_lock().is_ok()
            {
                remove(&path);
            }
            DirBuilder::new()
                .mode(0o700)
                .create(&path)
                .map_err(|error| match error.kind() {
                    ErrorKind::AlreadyExists => {
                        io::Error::other(format!("{} is in the way", path.display()))
                    }
                    _ => error,
                })?;
            let (folder, target) = (File::open(&path)?, target.into());
            folder.try_lock()?;
            Ok(Self {
                path,
                target,
                folder,
            })
        };
        attempt().map_err(at(target))
    }

    /// A new file in it, and its path.
    pub(crate) fn create(&self, name: &str) -> io::Result<(File, PathBuf)> {
        let (mut options, path) = (File::options(), self.path.join(name));
        options.read(true).write(true).create_new(true).mode(0o600);
        Ok((options.open(&path)?, path))
    }

    /// Its files must be durable.
    pub(crate) fn commit(&self) -> io::Result<()> {
        self.folder.sync_all()?;
        match renameat_with(CWD, &self.path, CWD, &self.target, RenameFlags::NOREPLACE) {
            // NFS has no such flag. A folder that has files is never replaced.
            Err(Errno::INVAL) => fs::rename(&self.path, &self.target)?,
            renamed => renamed?,
        }
        File::open(self.target.join(".."))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Unless it has anything that is not a backup's.
fn remove(folder: &Path) {
    let files = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten());
    let is_ours = |file: &fs::DirEntry| {
        let name = file.file_name().to_string_lossy().into_owned();
        [SNAPSHOT, DISK, HEADER].contains(&name.trim_end_matches(|c: char| c.is_ascii_digit()))
    };
    if files.iter().all(is_ours) && !folder.is_symlink() {
        files
            .iter()
            .for_each(|file| _ = fs::remove_file(file.path()));
        let _ = fs::remove_dir(folder);
    }
}
