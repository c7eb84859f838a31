//! Copies that keep all that a file has.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};

/// The copy of each file that has several names.
type Copies = HashMap<(u64, u64), PathBuf>;

/// Gives `to` the owner, the mode, the extended attributes and the times of `from`.
pub fn attributes(from: &Path, to: &Path) -> io::Result<()> {
    let about = fs::symlink_metadata(from)?;
    // First, since it clears the setuid bit and a file's capabilities.
    lchown(to, Some(about.uid()), Some(about.gid()))?;
    for name in xattr::list(from)? {
        let value = xattr::get(from, &name)?.unwrap_or_default();
        match xattr::set(to, name, &value) {
            // Before Linux 6.6, tmpfs takes none of the user's.
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            set => set?,
        }
    }
    if !about.is_symlink() {
        fs::set_permissions(to, about.permissions())?;
    }
    let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
    let times = Timestamps {
        last_access: time(about.atime(), about.atime_nsec()),
        last_modification: time(about.mtime(), about.mtime_nsec()),
    };
    Ok(utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Copies all that is in the folder `from` into the folder `to`.
pub fn contents(from: &Path, to: &Path) -> io::Result<()> {
    folder(from, to, &mut Copies::new())
}

fn folder(from: &Path, to: &Path, copies: &mut Copies) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, about) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        if about.nlink() > 1 && !about.is_dir() {
            let first = copies.entry((about.dev(), about.ino()));
            let first = first.or_insert_with(|| to.clone());
            if *first != to {
                fs::hard_link(first, to)?;
                continue;
            }
        }
        match FileType::from_raw_mode(about.mode()) {
            FileType::Directory => {
                fs::create_dir_all(&to).and_then(|()| folder(&from, &to, copies))?
            }
            FileType::Symlink => symlink(fs::read_link(&from)?, &to)?,
            FileType::RegularFile => sparsely(&from, &to)?,
            kind => mknodat(CWD, &to, kind, Mode::empty(), about.rdev())?,
        }
        attributes(&from, &to)?;
    }
    Ok(())
}

/// The served disk has zeros for a file's holes.
fn sparsely(from: &Path, to: &Path) -> io::Result<()> {
    let (mut from, to) = (File::open(from)?, File::create(to)?);
    let (mut buffer, mut offset) = ([0; 64 << 10], 0);
    while let len @ 1.. = from.read(&mut buffer)? {
        if buffer[..len].iter().any(|&byte| byte != 0) {
            to.write_all_at(&buffer[..len], offset)?;
        }
        offset += len as u64;
    }
    to.set_len(offset)
}
