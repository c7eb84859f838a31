//! Takes a program out of Debian's packages with only the libraries that it is linked to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::apt::Apt;
use crate::{Error, tool};

const LOADER: &str = "ld-linux-x86-64.so.2";

/// Unpacks `packages` and those of their libraries.
pub fn unpack(apt: &Apt, packages: &[&str]) -> Result<(), Error> {
    let mut all = BTreeSet::new();
    for &name in packages {
        all.extend(apt.libraries_of(name)?.into_iter().chain([name.into()]));
    }
    apt.unpack(&Vec::from_iter(all))
}

/// The loader and the libraries of an unpacked `program`: where each belongs, and where it is.
pub fn libraries(apt: &Apt, program: &Path) -> Result<BTreeMap<String, PathBuf>, Error> {
    let loader = apt.find("the dynamic loader", |path| path.ends_with(LOADER))?;
    let search = "lib/x86_64-linux-gnu:usr/lib/x86_64-linux-gnu";
    let mut list = Command::new(&loader);
    list.current_dir(&apt.tree).env_clear();
    list.args(["--inhibit-cache", "--library-path", search]);
    list.arg("--list").arg(program);

    let mut files = BTreeMap::from([(format!("lib64/{LOADER}"), loader)]);
    for line in tool::text(&mut list)?.lines() {
        if let [name, "=>", path, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            && name.starts_with("lib")
        {
            files.insert(format!("lib/{name}"), apt.tree.join(path));
        }
    }
    Ok(files)
}
