//! Where a kernel comes from.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::WalkDir;

use crate::apt::Apt;
use crate::error::At;
use crate::initramfs::Initramfs;
use crate::modules::Modules;
use crate::{Error, Image, kernel};

pub(crate) const GUEST_FLAVOUR: &str = "cloud-amd64";

/// Any kernel for the lab.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Linux {
    /// Debian's newest, which must have `UFFDIO_MOVE`.
    Newest,
    /// Debian 12's own, which lacks it.
    V6_1,
    /// A package that apt offers, or the start of the version of one, such as `6.12.100`.
    Package(String),
    /// A `.deb`, a folder of them, or a folder with a kernel and its modules, such as a build tree.
    Path(PathBuf),
}

impl From<&OsStr> for Linux {
    /// Reads the value of `--linux`.
    fn from(text: &OsStr) -> Self {
        let is_a_name = |name: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "+-.~".contains(c);
            name.chars().all(is_plain) && !name.ends_with(".deb") && !Path::new(name).exists()
        };
        match text.to_str() {
            Some("newest") => Self::Newest,
            Some("6.1") => Self::V6_1,
            Some(name) if is_a_name(name) => Self::Package(name.into()),
            _ => Self::Path(text.into()),
        }
    }
}

impl Linux {
    /// What tells a changed kernel at the same path from the one in the cache.
    pub fn fingerprint(&self) -> Result<Vec<(PathBuf, u64, SystemTime)>, Error> {
        let Self::Path(path) = self else {
            return Ok(Vec::new());
        };
        let files = WalkDir::new(fs::canonicalize(path).at(path)?).sort_by_file_name();
        let files = files.into_iter().flatten().map(|file| file.into_path());
        let describe = |file: PathBuf| {
            let found = file.metadata().ok()?;
            Some((file, found.len(), found.modified().ok()?))
        };
        let matters = |file: &PathBuf| is_package(file) || kernel::is_kernel(file);
        let found: Vec<_> = files.filter(matters).filter_map(describe).collect();
        if found.is_empty() {
            return Err(Error::NoKernel(path.clone(), "a .deb or a kernel".into()));
        }
        Ok(found)
    }

    /// The name of the package of [`Self::Newest`].
    pub fn newest_package(apt: &Apt, flavour: &str) -> Result<String, Error> {
        kernel::choose(apt, flavour, "Linux 6.8 or later", |v| v >= &[6, 8])
    }

    /// Returns a folder that has the kernel and its modules somewhere in it.
    pub fn unpack(&self, apt: &Apt, flavour: &str) -> Result<PathBuf, Error> {
        let package = match self {
            Self::Newest => Self::newest_package(apt, flavour)?,
            Self::V6_1 => kernel::choose(apt, flavour, "Linux 6.1", |v| v.starts_with(&[6, 1]))?,
            Self::Package(name) => match name.split('.').map(str::parse).collect() {
                Ok::<Vec<u32>, _>(start) => {
                    let name = format!("Linux {name}");
                    kernel::choose(apt, flavour, &name, |version| version.starts_with(&start))?
                }
                Err(_) if apt.search("^linux-")?.contains(name) => name.clone(),
                Err(_) => return Err(Error::NoPackage(format!("kernel package {name:?}"))),
            },
            Self::Path(path) => {
                let files = WalkDir::new(path).max_depth(1).into_iter().flatten();
                let mut packages = files.filter(|file| is_package(file.path())).peekable();
                if packages.peek().is_none() {
                    return fs::canonicalize(path).at(path);
                }
                packages.try_for_each(|package| apt.unpack_file(package.path()))?;
                return Ok(apt.tree.clone());
            }
        };
        // A metapackage only names others, and newer kernels come in parts.
        let parts = [
            "linux-image-",
            "linux-base-",
            "linux-binary-",
            "linux-modules-",
        ];
        let is_part = |name: &str| parts.iter().any(|start| name.starts_with(start));
        let mut packages = apt.needs_among(&package, is_part)?;
        packages.push(package);
        apt.unpack(&packages).map(|()| apt.tree.clone())
    }
}

/// Writes Debian's cloud kernel to `image`, and starts its initramfs with `modules`. Returns that,
/// and the path of busybox.
pub(crate) fn for_a_guest(
    apt: &Apt,
    image: &Image,
    modules: &[&str],
) -> Result<(Initramfs, PathBuf), Error> {
    let tree = Linux::Newest.unpack(apt, GUEST_FLAVOUR)?;
    kernel::copy(&tree, image)?;
    let (busybox, mut initramfs) = (kernel::busybox(apt)?, Initramfs::default());
    let mut all = Modules::under(&tree, &busybox)?;
    (modules.iter()).try_for_each(|name| all.add(name, &mut initramfs))?;
    Ok((initramfs, busybox))
}

fn is_package(file: &Path) -> bool {
    file.extension().is_some_and(|end| end == "deb")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_package_unless_it_can_only_be_a_path() {
        let read = |text: &str| Linux::from(OsStr::new(text));
        assert_eq!(read("6.1"), Linux::V6_1);
        for name in ["6.12.100", "linux-image-6.12.100+deb12-amd64"] {
            assert_eq!(read(name), Linux::Package(name.into()));
        }
        for path in ["a.deb", "src", "./6.1", "a folder, é"] {
            assert_eq!(read(path), Linux::Path(path.into()));
        }
    }
}
