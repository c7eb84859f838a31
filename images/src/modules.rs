//! Finds a kernel's modules, and puts them in an initramfs with all that they need.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use walkdir::WalkDir;

use crate::error::At;
use crate::initramfs::Initramfs;
use crate::{Error, tool};

/// The kernel's list of the modules that are part of it.
pub const BUILT_IN: &str = "modules.builtin";

/// One kernel's modules.
pub struct Modules {
    tree: PathBuf,
    busybox: PathBuf,
    /// Each module's file, by its name.
    pub files: HashMap<String, PathBuf>,
    /// Where [`BUILT_IN`] is.
    pub list_of_built_in: PathBuf,
    /// Built in, or added already.
    known: HashSet<String>,
    added: usize,
}

impl Modules {
    /// Those anywhere in `tree`. `busybox` unpacks them.
    pub fn under(tree: &Path, busybox: &Path) -> Result<Self, Error> {
        let all = WalkDir::new(tree).sort_by_file_name().into_iter().flatten();
        let all: Vec<_> = all.map(walkdir::DirEntry::into_path).collect();
        let list = all.iter().find(|path| path.ends_with(BUILT_IN)).cloned();
        let list = list.ok_or_else(|| Error::NoKernel(tree.into(), "a kernel's modules".into()))?;
        let built_in = fs::read_to_string(&list).at(&list)?;
        let named = |path: PathBuf| Some((name_of(&path)?, path));
        Ok(Self {
            tree: tree.into(),
            busybox: busybox.into(),
            known: built_in
                .lines()
                .map(Path::new)
                .filter_map(name_of)
                .collect(),
            files: all.into_iter().filter_map(named).collect(),
            list_of_built_in: list,
            added: 0,
        })
    }

    /// Adds the module to `modules/`, after those that it needs. The names sort in that order.
    pub fn add(&mut self, name: &str, to: &mut Initramfs) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if !self.known.insert(name.clone()) {
            return Ok(());
        }
        let lacking = || Error::NoKernel(self.tree.clone(), format!("the module {name}"));
        let code = self.read(self.files.get(&name).ok_or_else(lacking)?)?;
        // A module's .modinfo section is a list of key=value strings.
        let mut strings = code.split(|&byte| byte == 0);
        let depends = strings.find_map(|string| string.strip_prefix(b"depends="));
        let depends = String::from_utf8_lossy(depends.unwrap_or_default());
        (depends.split_terminator(',')).try_for_each(|other| self.add(other, to))?;
        to.file(&format!("modules/{:03}-{name}.ko", self.added), &code);
        self.added += 1;
        Ok(())
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>, Error> {
        let (program, argument) = match file.extension().and_then(|end| end.to_str()) {
            Some("xz") => (self.busybox.as_path(), "xzcat"),
            Some("gz") => (self.busybox.as_path(), "zcat"),
            Some("zst") => (Path::new("zstd"), "-dc"),
            _ => return fs::read(file).at(file),
        };
        tool::bytes(Command::new(program).arg(argument).arg(file))
    }
}

fn name_of(path: &Path) -> Option<String> {
    let (name, end) = path.file_name()?.to_str()?.rsplit_once(".ko")?;
    let is_one = ["", ".xz", ".gz", ".zst"].contains(&end);
    is_one.then(|| name.replace('-', "_"))
}
