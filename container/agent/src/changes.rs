//! Lists how the container's root differs from its image, as `podman diff` does.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use container_protocol::Container;

use crate::covered::Covered;
use crate::disks;
use crate::places::Places;

/// Writes a line for each path: `A` if it was added, `C` if changed and `D` if deleted.
pub fn list(container: &Container, covered: &Covered, mut to: impl Write) -> io::Result<()> {
    let (mut layers, root) = (
        disks::layers_of_root(container),
        Places::of(&container.id).root(),
    );
    let image = layers.pop().unwrap_or_default();
    // Each has the path, and whether the image has a folder above it.
    let mut pending = vec![(PathBuf::new(), true)];
    while let Some((path, image_has_parent)) = pending.pop() {
        let shown = Path::new("/").join(&path);
        if covered.has(&shown) {
            continue;
        }
        let now = fs::symlink_metadata(root.join(&path)).ok();
        let before = fs::symlink_metadata(image.join(&path))
            .ok()
            .filter(|_| image_has_parent);
        let is_written = layers
            .iter()
            .any(|layer| layer.join(&path).symlink_metadata().is_ok());
        let kind = match (&before, &now) {
            (Some(_), Some(_)) if !is_written => continue,
            (Some(_), Some(_)) => 'C',
            (Some(_), None) => 'D',
            (None, _) => 'A',
        };
        if shown.parent().is_some() {
            let text = shown.to_string_lossy().replace(char::is_control, "?");
            writeln!(to, "{kind} {text}")?;
        }
        if now.is_some_and(|it| it.is_dir()) {
            let was_a_folder = before.is_some_and(|it| it.is_dir());
            let mut names = names_in(&root.join(&path))?;
            if was_a_folder {
                names.extend(names_in(&image.join(&path))?);
            }
            pending.extend(
                names
                    .iter()
                    .rev()
                    .map(|name| (path.join(name), was_a_folder)),
            );
        }
    }
    to.flush()
}

fn names_in(folder: &Path) -> io::Result<BTreeSet<OsString>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect()
}
