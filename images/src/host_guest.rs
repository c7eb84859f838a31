//! The containers' guest of a host that is set up. It follows Debian's updates.
//!
//! Each build has a folder of its own, and a link names the newest. The one before it stays, for the
//! containers that were created with it and have not started yet.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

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
    if fs::read_to_string(link.join(RECIPE)).is_ok_and(|made_from| made_from == recipe) {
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
        for file in [image.kernel(), image.initrd(), draft.path().join(RECIPE)] {
            File::open(file)?.sync_all()?;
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
