//! The containers' guest of a host that is set up. It follows Debian's updates.
//!
//! Each build has a folder of its own, and a link names the newest. The one before it stays, for the
//! containers that were created with it and have not started yet.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use walkdir::WalkDir;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, Image};

/// `cryptvmm setup` makes this folder.
pub const HOST_GUEST: &str = "/var/lib/cryptvmm/container-guest";
const NEWEST: &str = "newest";
/// In a build: what it was made from.
const RECIPE: &str = "recipe";

/// The newest build in `home`. If there is none or with `refresh`, it asks for today's `recipe`, and
/// has `build` make another if that has changed.
pub(crate) fn newest(
    home: &Path,
    refresh: bool,
    recipe: impl FnOnce(&Apt) -> Result<String, Error>,
    build: impl FnOnce(&Apt, &Image) -> Result<(), Error>,
) -> Result<Image, Error> {
    let link = home.join(NEWEST);
    let found = || fs::canonicalize(&link).map(Image::in_folder).at(&link);
    if !refresh && link.exists() {
        return found();
    }
    let claim = File::open(home).at(home)?;
    claim.lock().at(home)?;
    let apt = Apt::new(home)?;
    let recipe = recipe(&apt)?;
    if fs::read_to_string(link.join(RECIPE))
        .is_ok_and(|made_from| !is_an_update(&made_from, &recipe))
    {
        return found();
    }
    let draft = tempfile::Builder::new()
        .prefix("build-")
        .tempdir_in(home)
        .at(home)?;
    let image = Image::in_folder(draft.path());
    build(&apt, &image)?;
    drop(apt);
    let publish = || {
        fs::write(draft.path().join(RECIPE), recipe)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        for entry in WalkDir::new(&draft) {
            File::open(entry?.path())?.sync_all()?;
        }
        let (earlier, name) = (
            fs::read_link(&link).ok(),
            draft.path().file_name().unwrap_or_default(),
        );
        symlink(name, draft.path().join(NEWEST))?;
        fs::rename(draft.path().join(NEWEST), &link)?;
        let is_kept = |it: &Path| {
            [
                Some(NEWEST.as_ref()),
                Some(name.as_ref()),
                earlier.as_deref(),
            ]
            .contains(&Some(it))
        };
        let others = fs::read_dir(home)?
            .flatten()
            .filter(|it| !is_kept(it.file_name().as_ref()));
        others.for_each(|entry| drop(fs::remove_dir_all(entry.path())));
        Ok(())
    };
    publish().at(home)?;
    drop(draft.keep());
    found()
}

/// Whether the recipe of the newest build in `home` has this `line`.
pub(crate) fn was_made_with(home: &Path, line: &str) -> bool {
    fs::read_to_string(home.join(NEWEST).join(RECIPE)).is_ok_and(|recipe| recipe.contains(line))
}

/// If the source of Debian's security updates cannot be reached, apt offers an older kernel.
fn is_an_update(made_from: &str, recipe: &str) -> bool {
    let kernel = |recipe: &str| {
        let line = recipe
            .lines()
            .find(|line| line.contains("linux-image-"))
            .unwrap_or_default();
        let numbers = line.split(|c: char| !c.is_ascii_digit());
        Vec::<u32>::from_iter(numbers.filter_map(|number| number.parse().ok()))
    };
    recipe != made_from && kernel(recipe) >= kernel(made_from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_is_an_update_but_to_an_older_kernel() {
        let recipe = |libc, kernel| {
            format!("Version: {libc}\nPackage: linux-image-6.12.{kernel}+deb13-cloud-amd64\n")
        };
        let updates =
            [(1, 100), (2, 100), (1, 101), (2, 99)].map(|(libc, kernel)| recipe(libc, kernel));
        assert_eq!(
            updates.map(|it| is_an_update(&recipe(1, 100), &it)),
            [false, true, true, false]
        );
    }
}
