//! What the lab and the guest share: a kernel of Debian's, some of its modules, and busybox.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::apt::Apt;
use crate::error::At;
use crate::initramfs::Initramfs;
use crate::{Error, Image, tool};

/// Which of Debian's kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernel {
    /// The newest, which must have `UFFDIO_MOVE`.
    #[default]
    Newest,
    /// Debian 12's own, which lacks it.
    Linux6_1,
}

impl Kernel {
    fn accepts(self, version: &[u32]) -> bool {
        match self {
            Self::Newest => version >= &[6, 8],
            Self::Linux6_1 => version.starts_with(&[6, 1]),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Newest => "Linux 6.8 or later",
            Self::Linux6_1 => "Linux 6.1",
        }
    }
}

/// Writes the kernel of `flavour` to `image`, and starts its initramfs: busybox, and `modules`
/// with all that they need, under names that sort in loading order.
pub(crate) fn base_system(
    apt: &Apt,
    image: &Image,
    (flavour, wanted): (&str, Kernel),
    modules: &[&str],
) -> Result<Initramfs, Error> {
    let package = newest(apt.search("^linux-image-[0-9]")?, flavour, wanted)
        .ok_or_else(|| Error::NoPackage(format!("{flavour} kernel of {}", wanted.name())))?;
    apt.unpack(&[package, "busybox-static".into()])?;
    let kernel = apt.find("a kernel", |path| file_name(path).starts_with("vmlinuz"))?;
    fs::copy(&kernel, image.kernel()).at(image.kernel())?;

    let mut initramfs = Initramfs::default();
    for folder in ["dev", "proc", "sys"] {
        initramfs.folder(folder, 0o755);
    }
    let busybox = apt.find("busybox", |path| path.ends_with("bin/busybox"))?;
    initramfs.copy_program("bin/busybox", &busybox)?;
    for applet in tool::text(Command::new(&busybox).arg("--list"))?.lines() {
        if applet != "busybox" {
            initramfs.link(&format!("bin/{applet}"), "busybox");
        }
    }

    let built_in = apt.find("modules", |path| path.ends_with("modules.builtin"))?;
    let built_in = fs::read_to_string(&built_in).at(&built_in)?;
    let mut loader = Modules {
        apt,
        busybox,
        known: built_in
            .lines()
            .map(Path::new)
            .filter_map(module_name)
            .collect(),
        in_order: Vec::new(),
    };
    modules.iter().try_for_each(|name| loader.add(name))?;
    for (index, (name, code)) in loader.in_order.iter().enumerate() {
        initramfs.file(&format!("modules/{index:02}-{name}.ko"), code);
    }
    Ok(initramfs)
}

struct Modules<'apt> {
    apt: &'apt Apt,
    busybox: PathBuf,
    /// Built in, or added already.
    known: Vec<String>,
    in_order: Vec<(String, Vec<u8>)>,
}

impl Modules<'_> {
    fn add(&mut self, name: &str) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if self.known.contains(&name) {
            return Ok(());
        }
        self.known.push(name.clone());
        let is_it = |path: &Path| module_name(path).as_ref() == Some(&name);
        let file = self.apt.find(&format!("the module {name}"), is_it)?;
        let code = if file_name(&file).ends_with(".xz") {
            tool::bytes(Command::new(&self.busybox).arg("xzcat").arg(&file))?
        } else {
            fs::read(&file).at(&file)?
        };
        // A module's .modinfo section is a list of key=value strings.
        let mut strings = code.split(|&byte| byte == 0);
        let depends = strings.find_map(|string| string.strip_prefix(b"depends="));
        let depends = String::from_utf8_lossy(depends.unwrap_or_default());
        (depends.split_terminator(',')).try_for_each(|other| self.add(other))?;
        self.in_order.push((name, code));
        Ok(())
    }
}

fn file_name(path: &Path) -> &str {
    (path.file_name().and_then(|name| name.to_str())).unwrap_or_default()
}

fn module_name(path: &Path) -> Option<String> {
    let name = file_name(path)
        .trim_end_matches(".xz")
        .strip_suffix(".ko")?;
    Some(name.replace('-', "_"))
}

/// The package with the highest version among those of exactly this flavour that are `wanted`.
fn newest(packages: Vec<String>, flavour: &str, wanted: Kernel) -> Option<String> {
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
        (is_ours && wanted.accepts(&numbers)).then_some(numbers)
    };
    let candidates = packages.into_iter().filter_map(|p| Some((version(&p)?, p)));
    candidates.max().map(|(_, package)| package)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_real_kernel_of_the_flavour_is_chosen() {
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
            newest(names.clone(), "amd64", Kernel::Newest).as_ref(),
            Some(&names[3])
        );
        assert_eq!(
            newest(names.clone(), "cloud-amd64", Kernel::Newest).as_ref(),
            Some(&names[7])
        );
        assert_eq!(newest(names[..2].to_vec(), "amd64", Kernel::Newest), None);
        let old = newest(names.clone(), "amd64", Kernel::Linux6_1);
        assert_eq!(old.as_ref(), Some(&names[0]));
    }
}
