//! Does inside a pod's volumes what the kubelet can only do around them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use container_protocol::LAST_WORDS;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::MountFlags;

use crate::files::{bind, resolve};

/// Applies an `fsGroup` to `path` and all in it. No container has that mounted yet.
pub fn give_to_group(path: &Path, group: u32) -> io::Result<()> {
    let about = fs::symlink_metadata(path)?;
    lchown(path, None, Some(group))?;
    if about.is_symlink() {
        return Ok(());
    }
    let added = if about.is_dir() { 0o2770 } else { 0o660 };
    fs::set_permissions(path, Permissions::from_mode(about.mode() | added))?;
    if about.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_to_group(&entry?.path(), group))?;
    }
    Ok(())
}

/// Shows the `subPath` `part` of `whole` at `path`. The folders that it lacks get the whole's mode.
pub fn bind_part((whole, part): (&Path, &Path), path: &Path, flags: MountFlags) -> io::Result<()> {
    let found = resolve(whole, part)?;
    let missing = Vec::from_iter(found.ancestors().take_while(|it| !it.exists()));
    for folder in missing.iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, whole.metadata()?.permissions())?;
    }
    // Another container may put a link in the way meanwhile.
    let (how, within) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT);
    let part = openat2(File::open(whole)?, part, how, Mode::empty(), within)?;
    let source = format!("/proc/self/fd/{}", part.as_raw_fd());
    bind(source.as_ref(), path, flags)
}

/// As much of the end of `file` as the kubelet would read.
pub fn last_words(file: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut words) = (File::open(file)?, Vec::new());
    let len = file.metadata()?.len();
    file.seek(SeekFrom::Start(len.saturating_sub(LAST_WORDS as u64)))?;
    file.take(LAST_WORDS as u64).read_to_end(&mut words)?;
    Ok(words)
}
