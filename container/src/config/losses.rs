//! Refuses a container that would lose what its engine means to keep.
//!
//! Writes outside a volume of ours go to the scratch disk, whose key dies with the VM. That loses
//! nothing only where the engine would remove them too, or the user has said that they may go.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::operator::Choices;
use super::pod::Pod;
use crate::error::{Result, refuse};

/// podman's `--rm`.
const AUTOREMOVE: (&str, &str) = ("io.podman.annotations.autoremove", "TRUE");
/// In the bundle of such a container, once it has been made. `podman restart` keeps its layer.
const HAS_RUN: &str = "cryptvmm.has-run";
/// The start of the name of each bundle that `podman build` makes.
const BUILDER: &str = "buildah";

/// A writable mount that the engine has made for an image's `VOLUME`.
pub(super) struct Anonymous {
    pub(super) destination: PathBuf,
    pub(super) source: PathBuf,
}

pub(super) struct Writes<'a> {
    pub(super) bundle: &'a Path,
    pub(super) has_writable_root: bool,
    pub(super) anonymous: &'a [Anonymous],
}

/// Returns a file to create with the container, if a second start would lose what the first wrote.
pub(super) fn check(
    writes: &Writes<'_>,
    annotations: &BTreeMap<String, String>,
    pod: &Pod,
    choices: &Choices,
) -> Result<Option<PathBuf>> {
    let bundle_name = writes.bundle.file_name().unwrap_or_default();
    if bundle_name.to_string_lossy().starts_with(BUILDER) {
        return refuse(
            "a step of a build cannot run on encrypted RAM, since its writes would not reach the \
             image. Build with the engine's usual runtime.",
        );
    }
    let is_removed = annotations.get(AUTOREMOVE.0).map(String::as_str) == Some(AUTOREMOVE.1);
    let marker = writes.bundle.join(HAS_RUN);
    let is_restart = is_removed && marker.exists();
    let ends_with_run = pod.is_kubernetes || (is_removed && !is_restart);

    let root = Path::new("/");
    let root = Some(root).filter(|_| writes.has_writable_root && !ends_with_run);
    let would_lose = |mount: &&Anonymous| {
        // Whoever puts a volume above it means its data to last.
        let mut volumes = choices.volumes.iter();
        let is_in_volume = volumes.any(|it| mount.destination.starts_with(&it.destination));
        let is_own = pod.is_kubernetes || is_made_after(&mount.source, writes.bundle);
        is_in_volume || !(ends_with_run && is_own)
    };
    let mounts = writes.anonymous.iter().filter(would_lose);
    let places = root.into_iter().chain(mounts.map(|it| &*it.destination));
    let lost: Vec<_> = places.filter(|it| !choices.is_ephemeral(it)).collect();
    if lost.is_empty() {
        return Ok(is_removed.then_some(marker));
    }

    let all = choices.ephemeral.iter().map(|it| &**it).chain(lost.clone());
    let all: Vec<_> = all.map(Path::to_string_lossy).collect();
    let (fate, removal) = match (is_restart, is_removed || pod.is_kubernetes) {
        (true, _) => ("has gone with its VM, so it cannot go on from there", ""),
        (_, true) => ("would be lost when it stops", ""),
        _ => (
            "would be lost when it stops",
            "remove the container when it stops (podman's --rm), or ",
        ),
    };
    refuse(format_args!(
        "what this container writes to {lost:?} {fate}. To keep a folder's data, give it an encrypted \
         volume with the annotation cryptvmm.volume.NAME=FOLDER. For what may be thrown away, \
         {removal}name it in an annotation. This one throws away all of it: cryptvmm.ephemeral={}",
        all.join(":").escape_debug()
    ))
}

/// A volume that is older than the container is another's, as with `--volumes-from`, and outlives it.
fn is_made_after(volume: &Path, bundle: &Path) -> bool {
    let made = |path| fs::metadata(path).and_then(|about| about.created()).ok();
    made(volume)
        .zip(made(bundle))
        .is_some_and(|(its, ours)| its >= ours)
}
