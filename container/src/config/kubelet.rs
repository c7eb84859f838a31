//! Tells what the kubelet has made for a pod, by its place in the pod's folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use container_protocol::Source;
use walkdir::WalkDir;

use crate::kept::is_mount_point;

/// The pod's folder, if `path` lies `depth` names down in its folder `name`.
fn pod_of<'a>(path: &'a Path, name: &str, depth: usize) -> Option<&'a Path> {
    let folder = path.ancestors().nth(depth).filter(|it| it.ends_with(name));
    folder?.parent().filter(|it| it.join("volumes").is_dir())
}

pub(super) fn is_hosts_file(path: &Path) -> bool {
    pod_of(path, "etc-hosts", 0).is_some()
}

/// Whether it is the file for a container's termination message.
pub(super) fn is_for_last_words(path: &Path) -> bool {
    pod_of(path, "containers", 2).is_some() && path.is_file()
}

pub(super) fn is_empty_dir(path: &Path) -> bool {
    path.parent()
        .is_some_and(|it| it.ends_with("volumes/kubernetes.io~empty-dir"))
}

/// A tmpfs like the kubelet's, if `path` is an `emptyDir` with `medium: Memory`.
pub(super) fn memory(path: &Path) -> Option<Source> {
    let (system, about) = (rustix::fs::statfs(path).ok()?, fs::metadata(path).ok()?);
    let size = system.f_blocks * system.f_bsize.cast_unsigned();
    let (mode, group) = (about.mode() & 0o7777, about.gid());
    let name = format!("dir-{}", path.file_name()?.display());
    let options = format!("mode={mode:o},gid={group},size={size}");
    (is_empty_dir(path) && is_mount_point(path) && system.f_type == libc::TMPFS_MAGIC)
        .then_some(Source::PodsMemory { name, options })
}

/// The folder of the pod's volume, if `path` is where the kubelet has mounted a `subPath` of that.
pub(super) fn whole_of(path: &Path) -> Option<PathBuf> {
    let name = path.ancestors().nth(2)?.file_name()?;
    let kinds = fs::read_dir(pod_of(path, "volume-subpaths", 3)?.join("volumes")).ok()?;
    let folder_in = |kind: PathBuf| match kind.ends_with("kubernetes.io~csi") {
        true => kind.join(name).join("mount"),
        false => kind.join(name),
    };
    let mut all = kinds.flatten().map(|kind| folder_in(kind.path()));
    all.find_map(|folder| fs::canonicalize(folder).ok())
}

/// The path in `whole` of the folder that is also mounted at `part`.
pub(super) fn path_in(whole: &Path, part: &Path) -> Option<PathBuf> {
    let inode = |path: &Path| {
        fs::symlink_metadata(path)
            .map(|it| (it.dev(), it.ino()))
            .ok()
    };
    let wanted = inode(&fs::canonicalize(part).ok()?)?;
    let mut all = WalkDir::new(whole).into_iter().flatten();
    let found = all.find(|it| inode(it.path()) == Some(wanted))?;
    found.path().strip_prefix(whole).ok().map(Into::into)
}
