//! Makes the places of mounts that lie inside a read-only shared folder, as crun does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Component;

use rustix::fs::{Mode, OFlags, mkdirat, openat};

use crate::config::MountPoint;

/// It follows no link. The guest says which place is missing, if one cannot be made.
pub(super) fn make(point: &MountPoint) -> io::Result<()> {
    let (mut folder, mut parts) = (
        OwnedFd::from(File::open(&point.folder)?),
        point.path.components().peekable(),
    );
    let safely = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    while let Some(Component::Normal(name)) = parts.next() {
        folder = if parts.peek().is_some() || point.is_folder {
            let _ = mkdirat(&folder, name, Mode::from_raw_mode(0o755));
            openat(&folder, name, safely | OFlags::DIRECTORY, Mode::empty())?
        } else {
            openat(
                &folder,
                name,
                safely | OFlags::CREATE | OFlags::EXCL,
                Mode::from_raw_mode(0o644),
            )?
        };
    }
    Ok(())
}
