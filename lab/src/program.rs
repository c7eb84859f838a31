//! Debian's servers, for tests that run them on this machine. To install one would also start it.

use std::fs;
use std::path::PathBuf;

use walkdir::WalkDir;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, cache};

/// The path of Debian's nginx, from the cache if it is there. It uses this machine's libraries.
pub fn nginx() -> Result<PathBuf, Error> {
    Ok(servers()?.join("nginx"))
}

/// A folder with Debian's `sshd`, any programs that it starts, and those of its libraries that this
/// machine lacks, for `LD_LIBRARY_PATH`.
pub fn sshd() -> Result<PathBuf, Error> {
    Ok(servers()?.join("sshd"))
}

/// They are fetched together, since most of the time goes into reading the package lists.
fn servers() -> Result<PathBuf, Error> {
    cache::entry("servers", (), false, |folder| {
        let apt = Apt::new(folder)?;
        let mut packages = apt.missing_for("openssh-server")?;
        packages.retain(|name| name.starts_with("lib"));
        packages.extend(["nginx".into(), "openssh-server".into()]);
        apt.unpack(&packages)?;
        let nginx = apt.find("nginx", |path| path.ends_with("sbin/nginx"))?;
        fs::rename(nginx, folder.join("nginx")).at(folder)?;

        let sshd = folder.join("sshd");
        fs::create_dir(&sshd).at(&sshd)?;
        for file in WalkDir::new(&apt.tree).into_iter().flatten() {
            let name = file.file_name().to_string_lossy();
            let is_program = ["sshd", "sshd-auth", "sshd-session"].contains(&&*name)
                && file.path().starts_with(apt.tree.join("usr"));
            if (is_program || name.contains(".so.")) && file.path().is_file() {
                fs::copy(file.path(), sshd.join(&*name)).at(&sshd)?;
            }
        }
        Ok(())
    })
}
