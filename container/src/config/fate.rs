//! Decides which of a container's writes may end with its VM.
//!
//! They go to the scratch disk, whose key dies with the VM. That loses nothing only where the engine
//! would remove them too, or the user has said that they may go.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::engines;
use super::operator::Choices;
use super::pod::Pod;
use crate::error::{Result, refuse};

/// podman's `--rm`.
const AUTOREMOVE: (&str, &str) = ("io.podman.annotations.autoremove", "TRUE");
/// In the bundle of such a container, once it has been made. `podman restart` keeps its layer.
const HAS_RUN: &str = "cryptvmm.has-run";
/// The start of the name of each bundle that `podman build` makes.
const BUILDER: &str = "buildah";

pub(super) struct Fate<'a> {
    bundle: &'a Path,
    choices: &'a Choices,
    is_kubernetes: bool,
    /// Whether the engine removes the container when it stops.
    is_removed: bool,
}

impl<'a> Fate<'a> {
    pub(super) fn of(
        bundle: &'a Path,
        annotations: &BTreeMap<String, String>,
        pod: &Pod,
        choices: &'a Choices,
    ) -> Result<Self> {
        if bundle
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .starts_with(BUILDER)
        {
            return refuse(
                "a step of a build cannot run on encrypted RAM, since its writes would not reach the \
                 image. Build with the engine's usual runtime.",
            );
        }
        Ok(Self {
            bundle,
            choices,
            is_kubernetes: pod.is_kubernetes,
            is_removed: annotations
                .get(AUTOREMOVE.0)
                .is_some_and(|it| it == AUTOREMOVE.1),
        })
    }

    /// A file to create with the container, if a second start would lose what the first wrote.
    pub(super) fn marker(&self) -> Option<PathBuf> {
        self.is_removed.then(|| self.bundle.join(HAS_RUN))
    }

    /// Whether the writes to `place` may go. It is a mount of `source`, or with none the root.
    pub(super) fn lets_go(&self, place: &Path, source: Option<&Path>) -> Result<bool> {
        let is_own = source.is_none_or(|it| {
            engines::is_anonymous_volume(it)
                && (self.is_kubernetes || is_made_after(it, self.bundle))
        });
        if self.choices.is_ephemeral(place) {
            Ok(true)
        } else if is_own && self.marker().is_some_and(|marker| marker.exists()) {
            refuse(format_args!(
                "what this container wrote to {place:?} has gone with its VM, because of --rm, so it \
                 cannot go on from there. Without --rm it is kept."
            ))
        } else {
            Ok(is_own && (self.is_kubernetes || self.is_removed))
        }
    }
}

/// A volume that is older than the container is another's, as with `--volumes-from`, and outlives it.
fn is_made_after(volume: &Path, bundle: &Path) -> bool {
    let made = |path| fs::metadata(path).and_then(|about| about.created()).ok();
    made(volume)
        .zip(made(bundle))
        .is_some_and(|(its, ours)| its >= ours)
}
