//! The places of a container's mounts. Its layer has a list of them, for a VM that only opens that layer.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use container_protocol::{Container, Source, receive, send};

use crate::places::Places;

/// Beside the layer's files, and not among them.
const LIST: &str = "mounts";

/// Each place, and whether a volume is there.
#[derive(Default)]
pub struct Covered(Vec<(PathBuf, bool)>);

impl Covered {
    pub fn by(container: &Container) -> Self {
        let mounts = container.mounts.iter();
        let is_volume = |source: &Source| matches!(source, Source::Volume(_));
        Self(
            mounts
                .map(|it| (it.destination.clone(), is_volume(&it.source)))
                .collect(),
        )
    }

    /// Those of the container's last start.
    pub fn from_layer(places: &Places) -> Self {
        Self(
            fs::File::open(places.layer().join(LIST))
                .and_then(receive)
                .unwrap_or_default(),
        )
    }

    pub fn save_in_layer(&self, places: &Places) -> io::Result<()> {
        match self.0.is_empty() || self.0 == Self::from_layer(places).0 {
            true => Ok(()),
            false => send(fs::File::create(places.layer().join(LIST))?, &self.0),
        }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.iter().any(|(place, _)| place == path)
    }

    /// Refuses a `path` at which the container sees something else than its root has.
    pub fn check(&self, path: &Path) -> io::Result<()> {
        refuse(self.0.iter().find(|(place, _)| path.starts_with(place)))
    }

    /// Refuses a folder that would seem to be whole, and lacks a volume.
    pub fn check_inside(&self, folder: &Path) -> io::Result<()> {
        refuse(
            self.0
                .iter()
                .find(|(place, is_volume)| *is_volume && place.starts_with(folder)),
        )
    }
}

fn refuse(found: Option<&(PathBuf, bool)>) -> io::Result<()> {
    found.map_or(Ok(()), |(place, _)| {
        Err(io::Error::other(format!(
            "{place:?} is a mount, and no part of the container's root. Give the folder that is \
             mounted there, or start the container"
        )))
    })
}
