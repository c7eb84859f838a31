//! Keeps what was built, so that it is built once.

use std::env::var_os;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::At;

/// A kernel and its initrd, in one folder.
#[derive(Clone, Debug)]
pub struct Image {
    folder: PathBuf,
}

impl Image {
    /// The image whose files are, or will be, in `folder`.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { folder }
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The kernel's file.
    pub fn kernel(&self) -> PathBuf {
        self.folder.join("bzImage")
    }

    /// The initrd's file.
    pub fn initrd(&self) -> PathBuf {
        self.folder.join("initrd")
    }

    /// The folder of the modules that the initrd lacks. Only the containers' guest has it.
    pub fn on_demand(&self) -> PathBuf {
        self.folder.join("on-demand")
    }
}

/// The folder of the entry `name`, which `build` fills if there is none for this `recipe` or if
/// `refresh` is set. An entry appears whole or not at all.
pub fn entry(
    name: &str,
    recipe: impl Hash,
    refresh: bool,
    build: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), recipe).hash(&mut hasher);
    let root = root()?;
    let folder = root.join(format!("{name}-{:016x}", hasher.finish()));
    let is_usable = || folder.is_dir() && !refresh;
    // Before the lock too: inside the lab the cache is read-only.
    if is_usable() {
        return Ok(folder);
    }

    fs::create_dir_all(&root).at(&root)?;
    let lock_path = root.join(format!("{name}.lock"));
    let lock = File::create(&lock_path).at(&lock_path)?;
    lock.lock().at(&lock_path)?;
    if !is_usable() {
        let partial = root.join(format!("{name}.partial"));
        remove(&partial)?;
        fs::create_dir(&partial).at(&partial)?;
        build(&partial)?;
        remove(&folder)?;
        fs::rename(&partial, &folder).at(&folder)?;
    }
    Ok(folder)
}

fn remove(folder: &Path) -> Result<(), Error> {
    if folder.exists() {
        fs::remove_dir_all(folder).at(folder)?;
    }
    Ok(())
}

fn root() -> Result<PathBuf, Error> {
    let set = |name| var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    let root = set("CRYPTVMM_CACHE")
        .or_else(|| Some(set("XDG_CACHE_HOME")?.join("cryptvmm")))
        // A service, such as containerd, has no HOME. Its user's is then looked up.
        .or_else(|| Some(std::env::home_dir()?.join(".cache/cryptvmm")))
        .ok_or(Error::NoCache)?;
    std::path::absolute(&root).at(&root)
}
