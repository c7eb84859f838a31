//! Debian's servers, for tests that run them on this machine. To install one would also start it.

use std::fs;
use std::path::PathBuf;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, cache};

/// The path of Debian's nginx, from the cache if it is there. It uses this machine's libraries.
pub fn nginx() -> Result<PathBuf, Error> {
    let folder = cache::entry("nginx", (), false, |folder| {
        let apt = Apt::new(folder)?;
        apt.unpack(&["nginx".into()])?;
        let program = apt.find("nginx", |path| path.ends_with("sbin/nginx"))?;
        fs::rename(program, folder.join("nginx")).at(folder)
    })?;
    Ok(folder.join("nginx"))
}
