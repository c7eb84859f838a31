//! Tells the files that an engine has made from the user's, by their paths.

use std::path::Path;

use super::kubelet;
use crate::kept::is_mount_point;

/// Engines write these anew for each start, so what a container writes to them need not last.
const MADE_FOR_EACH_START: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
/// Engines mount these as writable without being asked.
const UNASKED: [&str; 8] = [
    "/etc/group",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/localtime",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/run/.containerenv",
    "/run/secrets",
];

/// The size of the tmpfs that an engine has mounted for a container's `/dev/shm`, if this is that.
pub(super) fn shared_memory(destination: &Path, source: &Path) -> Option<u64> {
    let system = rustix::fs::statfs(source).ok()?;
    let is_own = destination == Path::new("/dev/shm") && is_in_engines_folder(source);
    is_own.then_some(system.f_blocks * system.f_bsize.cast_unsigned())
}

pub(super) fn is_made_for_each_start(destination: &Path, source: &Path) -> bool {
    MADE_FOR_EACH_START.map(Path::new).contains(&destination)
        && (kubelet::is_hosts_file(source) || is_in_engines_folder(source))
}

/// Whether an engine would mount something here unasked.
pub(super) fn is_usual(destination: &Path) -> bool {
    UNASKED.iter().any(|own| destination.starts_with(own))
}

/// Whether it is the engine's own, and does not change while the container runs. podman's `--secret`
/// can be anywhere.
pub(super) fn is_own(destination: &Path, source: &Path) -> bool {
    let is_in = |name| source.parent().is_some_and(|folder| folder.ends_with(name));
    is_in("userdata/secrets")
        || is_usual(destination)
            && !is_volume(source)
            && (is_in_engines_folder(source) || is_in("userdata/run"))
}

/// Whether it is one of the files that an engine keeps for a container or a pod, in a folder named by
/// its id. podman, CRI-O and Docker have one more folder in between for some.
fn is_in_engines_folder(path: &Path) -> bool {
    let folder = path.parent().unwrap_or(path);
    let is_between = folder.ends_with("userdata") || folder.ends_with("mounts");
    has_random_name(folder.parent().filter(|_| is_between).unwrap_or(folder))
}

/// Engines name what they make by 64 random hexadecimal digits.
fn has_random_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.len() == 64 && name.iter().all(u8::is_ascii_hexdigit)
}

/// The folder that bears a volume's name, if `path` is where an engine would keep a volume.
fn named_folder(path: &Path) -> Option<&Path> {
    let folder = path.parent().filter(|_| path.ends_with("_data"));
    let folder = folder.or(Some(path).filter(|it| has_random_name(it)))?;
    folder.parent()?.ends_with("volumes").then_some(folder)
}

/// Whether the engine keeps this folder. A volume with `o=bind` is the user's folder, mounted there.
pub(super) fn is_volume(path: &Path) -> bool {
    named_folder(path).is_some() && !is_mount_point(path)
}

/// What an engine makes for an image's `VOLUME`.
pub(super) fn is_anonymous_volume(path: &Path) -> bool {
    named_folder(path).is_some_and(has_random_name)
}
