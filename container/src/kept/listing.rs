//! The plaintext files in a volume's folder.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use container_protocol::have_same_content;
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags, openat2, unlinkat,
};
use walkdir::{DirEntry, WalkDir};

use crate::error::{During, Result, refuse};

/// Each file, after the folder that it is in.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Listing(Vec<Listed>);

#[derive(Clone, PartialEq)]
struct Listed {
    /// From the top folder.
    path: PathBuf,
    is_folder: bool,
    inode: (u64, u64),
    len: u64,
    changed: (i64, i64),
}

/// Leaves out our own files, and the empty `lost+found` of a file system that is all the volume's.
fn walk(folder: &Path) -> impl Iterator<Item = io::Result<(PathBuf, Metadata)>> {
    let is_users = |entry: &DirEntry| {
        let is_empty = || fs::read_dir(entry.path()).is_ok_and(|mut it| it.next().is_none());
        let name = entry.file_name().as_bytes();
        entry.depth() > 1 || !(super::is_ours(name) || name == b"lost+found" && is_empty())
    };
    let entries = WalkDir::new(folder)
        .min_depth(1)
        .into_iter()
        .filter_entry(is_users);
    entries.map(move |entry| {
        let entry = entry?;
        let path = entry
            .path()
            .strip_prefix(folder)
            .map_err(io::Error::other)?;
        Ok((path.into(), entry.metadata()?))
    })
}

fn open_in(top: &Path, path: &Path, resolve: ResolveFlags) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(openat2(
        File::open(top)?,
        Path::new(".").join(path),
        flags,
        Mode::empty(),
        resolve,
    )?)
}

impl Listing {
    pub(crate) fn of(folder: &Path) -> Result<Self> {
        let describe = |(path, about): (PathBuf, Metadata)| Listed {
            path,
            is_folder: about.is_dir(),
            inode: (about.dev(), about.ino()),
            len: about.len(),
            changed: (about.ctime(), about.ctime_nsec()),
        };
        let all = walk(folder)
            .map(|entry| entry.map(describe))
            .collect::<io::Result<_>>();
        all.map(Self).during(format_args!("list {folder:?}"))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// It looks at one file at most.
    pub(crate) fn has_any(folder: &Path) -> bool {
        walk(folder).next().is_some()
    }

    pub(crate) fn has_only_folders(folder: &Path) -> bool {
        walk(folder).all(|entry| entry.is_ok_and(|(_, about)| about.is_dir()))
    }

    /// Whether each file in `folder` is the same as the one that the image in `root` has at `place`.
    pub(crate) fn is_from_image(folder: &Path, root: &Path, place: &Path) -> bool {
        let Ok(covered) = open_in(root, place, ResolveFlags::IN_ROOT) else {
            return false;
        };
        let image = PathBuf::from(format!("/proc/self/fd/{}", covered.as_raw_fd()));
        let is_same = |(path, _)| have_same_content(&folder.join(&path), &image.join(&path));
        walk(folder).all(|entry| entry.and_then(is_same).unwrap_or(false))
    }

    /// Refuses files of which a move would take away more than the folder's own, or lose later writes.
    pub(crate) fn check_movable(&self, folder: &Path) -> Result<()> {
        for inner in self.0.iter().map(|it| folder.join(&it.path)) {
            if is_mount_point(&inner) {
                return refuse(format_args!(
                    "{inner:?} is a mount point. Unmount it first."
                ));
            }
        }
        let inodes = HashSet::<_>::from_iter(self.0.iter().map(|it| it.inode));
        for process in fs::read_dir("/proc")
            .during("list the processes")?
            .flatten()
        {
            let mut open = fs::read_dir(process.path().join("fd"))
                .into_iter()
                .flatten()
                .flatten();
            let is_listed = |about: Metadata| inodes.contains(&(about.dev(), about.ino()));
            if open.any(|link| fs::metadata(link.path()).is_ok_and(is_listed)) {
                return refuse(format_args!(
                    "process {} has a file in {folder:?} open. Stop it first.",
                    process.file_name().display()
                ));
            }
        }
        Ok(())
    }

    /// It follows no link, even if the folder's owner puts one in the way meanwhile.
    pub(super) fn remove_from(&self, folder: &Path) -> Result<()> {
        self.0.iter().rev().try_for_each(
            |Listed {
                 path, is_folder, ..
             }| {
                let remove = || -> io::Result<()> {
                    let parent = open_in(
                        folder,
                        path.parent().unwrap_or(path),
                        ResolveFlags::NO_SYMLINKS,
                    )?;
                    let flags = if *is_folder {
                        AtFlags::REMOVEDIR
                    } else {
                        AtFlags::empty()
                    };
                    Ok(unlinkat(
                        parent,
                        path.file_name().unwrap_or_default(),
                        flags,
                    )?)
                };
                remove().during(format_args!("remove the plaintext {:?}", folder.join(path)))
            },
        )
    }
}

/// Whether something is mounted at `path`.
pub(crate) fn is_mount_point(path: &Path) -> bool {
    let about = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    about.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
