//! Fetches and unpacks Debian's packages without installing them.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use walkdir::WalkDir;

use crate::error::At;
use crate::{Error, tool};

/// The machine's apt sources, with package lists of our own: those need no root and are fresh.
pub struct Apt {
    work: TempDir,
    /// Where packages are unpacked.
    pub tree: PathBuf,
}

impl Apt {
    /// With its lists and its tree in a temporary folder below `parent`.
    pub fn new(parent: &Path) -> Result<Self, Error> {
        if !tool::is_on_path("apt-get") {
            return Err(Error::NoPackage("packages, for it is not installed".into()));
        }
        let work = TempDir::new_in(parent).at(parent)?;
        for folder in ["lists/partial", "cache/archives/partial", "tree"] {
            fs::create_dir_all(work.path().join(folder)).at(parent)?;
        }
        let tree = work.path().join("tree");
        let apt = Self { work, tree };
        tracing::info!("reading Debian's package lists");
        // One broken source need not matter; a package that is missing is reported later.
        if let Err(error) = tool::bytes(apt.command("apt-get").arg("update")) {
            tracing::warn!("{error}");
        }
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (option, folder) in [("Dir::State::Lists=", "lists"), ("Dir::Cache=", "cache")] {
            let mut setting = OsString::from(option);
            setting.push(self.work.path().join(folder));
            command.arg("-o").arg(setting);
        }
        // Docker's images turn this cache off, and each query then reads all the lists again.
        command.args(["-o", "Dir::Cache::pkgcache=pkgcache.bin"]);
        command.args(["-o", "APT::Sandbox::User=root", "-o", "Acquire::Retries=3"]);
        command
    }

    /// The names that match a regular expression.
    pub fn search(&self, pattern: &str) -> Result<Vec<String>, Error> {
        let mut search = self.command("apt-cache");
        let found = tool::text(search.args(["search", "--names-only", pattern]))?;
        let names = found.lines().filter_map(|line| line.split(' ').next());
        Ok(names.map(String::from).collect())
    }

    /// Lines with the name and the version of each of `packages`, as they would be downloaded.
    pub fn versions<'a>(&self, packages: impl Iterator<Item = &'a str>) -> Result<String, Error> {
        let mut show = self.command("apt-cache");
        let shown = tool::text(show.args(["show", "--no-all-versions"]).args(packages))?;
        let is_wanted =
            |line: &&str| line.starts_with("Package: ") || line.starts_with("Version: ");
        Ok(shown.split_inclusive('\n').filter(is_wanted).collect())
    }

    /// The packages that `package` depends on directly.
    pub fn needs(&self, package: &str) -> Result<Vec<String>, Error> {
        let mut depends = self.command("apt-cache");
        let listed = tool::text(depends.args(["depends", "--important", package]))?;
        let names = listed.lines().map(str::trim);
        let names =
            names.filter_map(|line| line.trim_start_matches("Pre").strip_prefix("Depends: "));
        Ok(names.map(String::from).collect())
    }

    /// The shared libraries that `package` needs, directly or not.
    pub fn libraries_of(&self, package: &str) -> Result<Vec<String>, Error> {
        let is_library = |name: &str| name.starts_with("lib") || name.starts_with("zlib");
        self.needs_among(package, is_library)
    }

    /// The packages that `package` needs, directly or through others that are `wanted`.
    pub fn needs_among(
        &self,
        package: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, Error> {
        let (mut found, mut next) = (vec![package.to_owned()], 0);
        while let Some(package) = found.get(next) {
            for name in self.needs(package)? {
                if wanted(&name) && !found.contains(&name) {
                    found.push(name);
                }
            }
            next += 1;
        }
        Ok(found.split_off(1))
    }

    /// What installing `package` would add to this machine.
    pub fn missing_for(&self, package: &str) -> Result<Vec<String>, Error> {
        self.missing_for_all(&[package])
    }

    /// The same for several packages.
    pub fn missing_for_all(&self, packages: &[&str]) -> Result<Vec<String>, Error> {
        let mut install = self.command("apt-get");
        install.args(["--simulate", "install", "--no-install-recommends"]);
        let plan = tool::text(install.args(packages))?;
        let names = plan
            .lines()
            .filter_map(|l| l.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(String::from).collect())
    }

    /// Downloads `packages` and unpacks them into the tree.
    pub fn unpack(&self, packages: &[String]) -> Result<(), Error> {
        tracing::info!("downloading and unpacking {}", packages.join(", "));
        let debs = TempDir::new_in(&self.work).at(&self.work)?;
        let mut download = self.command("apt-get");
        tool::bytes(download.arg("download").args(packages).current_dir(&debs))?;
        for deb in fs::read_dir(&debs).at(&debs)? {
            self.unpack_file(&deb.at(&debs)?.path())?;
        }
        Ok(())
    }

    /// Unpacks a package that is here already.
    pub fn unpack_file(&self, deb: &Path) -> Result<(), Error> {
        tool::bytes(
            Command::new("dpkg-deb")
                .args(["-x", "--"])
                .args([deb, &self.tree]),
        )
        .map(drop)
    }

    /// The first regular file in the tree whose path, from the tree's root, is `wanted`. Releases
    /// of Debian differ in where they put things.
    pub fn find(&self, what: &str, wanted: impl Fn(&Path) -> bool) -> Result<PathBuf, Error> {
        (WalkDir::new(&self.tree).into_iter().flatten())
            .filter(|entry| entry.file_type().is_file())
            .map(walkdir::DirEntry::into_path)
            .find(|path| path.strip_prefix(&self.tree).is_ok_and(&wanted))
            .ok_or_else(|| Error::NoPackage(format!("package with {what}")))
    }
}
