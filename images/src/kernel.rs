//! What the lab and the guests share: a kernel of Debian's, and busybox.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::apt::Apt;
use crate::error::At;
use crate::{Error, Image};

/// Unpacks a static busybox, and returns its path.
pub fn busybox(apt: &Apt) -> Result<PathBuf, Error> {
    apt.unpack(&["busybox-static".into()])?;
    apt.find("busybox", |path| path.ends_with("bin/busybox"))
}

/// Whether `path` has the name of a kernel's file.
pub fn is_kernel(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == "bzImage" || name.starts_with("vmlinuz")
}

/// Copies the one kernel in `tree` to `image`.
pub fn copy(tree: &Path, image: &Image) -> Result<(), Error> {
    let files = WalkDir::new(tree).into_iter().flatten();
    let files = files.filter(|file| file.file_type().is_file() && is_kernel(file.path()));
    match &files.collect::<Vec<_>>()[..] {
        [kernel] => fs::copy(kernel.path(), image.kernel())
            .map(drop)
            .at(kernel.path()),
        [] => Err(Error::NoKernel(tree.into(), "a vmlinuz or bzImage".into())),
        _ => Err(Error::SeveralKernels),
    }
}

/// The name of the newest package of `flavour` whose version is `wanted`.
pub fn choose(
    apt: &Apt,
    flavour: &str,
    name: &str,
    wanted: impl Fn(&[u32]) -> bool,
) -> Result<String, Error> {
    newest(apt.search("^linux-image-[0-9]")?, flavour, wanted)
        .ok_or_else(|| Error::NoPackage(format!("{flavour} kernel of {name}")))
}

/// The package with the highest version among those of exactly this flavour that are `wanted`.
fn newest(packages: Vec<String>, flavour: &str, wanted: impl Fn(&[u32]) -> bool) -> Option<String> {
    let version = |package: &str| {
        let version = package
            .strip_prefix("linux-image-")?
            .strip_suffix(flavour)?;
        let version = version.strip_suffix('-')?;
        // "6.12-" is a metapackage, and "…-rt-" another flavour.
        let is_ours = version.matches('.').count() >= 2
            && !version.ends_with("-rt")
            && !version.ends_with("-cloud");
        let numbers = version.split(|c: char| !c.is_ascii_digit());
        let numbers: Vec<u32> = numbers.filter_map(|number| number.parse().ok()).collect();
        (is_ours && wanted(&numbers)).then_some(numbers)
    };
    let candidates = packages.into_iter().filter_map(|p| Some((version(&p)?, p)));
    candidates.max().map(|(_, package)| package)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_real_kernel_of_the_flavour_is_chosen() {
        let is_new = |version: &[u32]| version >= &[6, 8];
        let names = [
            "6.1.0-59-amd64",
            "6.12-amd64",
            "6.12.99+deb12-amd64",
            "6.12.100+deb12-amd64",
            "6.12.100+deb12-cloud-amd64",
            "6.12.101+deb12-rt-amd64",
            "6.12.102+deb12-amd64-dbg",
            "6.12.103+deb12-cloud-amd64",
        ];
        let names = names.map(|name| format!("linux-image-{name}")).to_vec();
        assert_eq!(
            newest(names.clone(), "amd64", is_new).as_ref(),
            Some(&names[3])
        );
        assert_eq!(
            newest(names.clone(), "cloud-amd64", is_new).as_ref(),
            Some(&names[7])
        );
        assert_eq!(newest(names[..2].to_vec(), "amd64", is_new), None);
        let old = newest(names.clone(), "amd64", |v| v.starts_with(&[6, 1]));
        assert_eq!(old.as_ref(), Some(&names[0]));
    }
}
