//! Opens a socket to other users.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use nix::unistd::Group;

use crate::Error;

/// Who may connect to a socket, and so sign.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    group: Option<u32>,
    mode: u32,
}

impl Access {
    /// `group` is a name or a number. `mode` is in octal; without one it is 0660 if there is a
    /// group, and otherwise 0600.
    pub fn parse(group: Option<&str>, mode: Option<&str>) -> Result<Self, Error> {
        let find_group = |name: &str| {
            let named = Group::from_name(name).ok().flatten();
            let id = named.map(|group| group.gid.as_raw());
            // To `chown`, the last number means no change.
            let id = id.or(name.parse().ok().filter(|&id| id != u32::MAX));
            id.ok_or_else(|| Error::NoSuchGroup(name.into()))
        };
        let parse_mode = |text: &str| {
            let mode = u32::from_str_radix(text, 8).ok();
            let mode = mode.filter(|&mode| mode <= 0o777 && mode & 0o200 != 0);
            mode.ok_or_else(|| Error::NotAMode(text.into()))
        };
        let usual_mode = if group.is_some() { 0o660 } else { 0o600 };
        Ok(Self {
            group: group.map(find_group).transpose()?,
            mode: mode.map_or(Ok(usual_mode), parse_mode)?,
        })
    }

    /// Gives them to the socket at `path`. The group comes first, so no other is ever let in.
    pub fn grant(&self, path: &Path) -> Result<(), Error> {
        if self.group.is_some() {
            chown(path, None, self.group).map_err(Error::GroupRefused)?;
        }
        let mode = Permissions::from_mode(self.mode);
        Ok(fs::set_permissions(path, mode)?)
    }
}
