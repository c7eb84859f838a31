//! The kernel module of the CPU root: its source, and builds of it for the lab's kernels.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::host;
use images::At;
use images::Error;
use images::apt::Apt;
use images::{Image, Linux, cache, tool};

macro_rules! source {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../host/module/", $name)))),*]
    };
}

const SOURCE: &[(&str, &str)] = source![
    "Kbuild",
    "call.S",
    "cryptvmm_key.h",
    "device.c",
    "dkms.conf",
    "frames.c",
    "freezer.c",
    "guards.c",
    "guests.c",
    "hooks.c",
    "hooks.h",
    "idle.c",
    "internal.h",
    "master.c",
    "pathless.c",
    "registers.S",
    "threads.c"
];
const BUILT: &str = "cryptvmm_key.ko";
const BUILT_FOR_TESTS: &str = "known-master.ko";

/// Builds of the module for one of the lab's kernels. They are for the lab alone.
#[derive(Clone, Debug)]
pub struct KeyModule {
    folder: PathBuf,
}

impl KeyModule {
    /// Builds them against that kernel's unpacked headers, unless the cache has them.
    pub fn for_lab(linux: &Linux) -> Result<Self, Error> {
        Self::for_image(&host::image(linux)?)
    }

    pub(crate) fn for_image(image: &Image) -> Result<Self, Error> {
        let release = release_of(&fs::read(image.kernel()).at(image.kernel())?);
        let folder = cache::entry("key-module", (&release, SOURCE), false, |folder| {
            tracing::info!("building the key module for Linux {release} (once)");
            // Not in the cache, whose path may have spaces, which the kernel's makefiles refuse.
            let apt = Apt::new(&std::env::temp_dir())?;
            let package = format!("linux-headers-{release}");
            if !apt.search("^linux-headers-[0-9]")?.contains(&package) {
                return Err(Error::NoPackage(format!(
                    "{package}, which the key module needs. If the lab's kernel is out of date, \
                     remove {}. `cryptvmm lab --no-key-module` does without the module",
                    image.folder().display()
                )));
            }
            let headers = unpack_headers(&apt, &package)?;
            for (name, known_master) in [(BUILT, "n"), (BUILT_FOR_TESTS, "y")] {
                let built = build(&apt.tree, &headers, known_master)?;
                fs::copy(&built, folder.join(name)).at(&built)?;
            }
            Ok(())
        })?;
        Ok(Self { folder })
    }

    /// The module as users build it.
    pub fn file(&self) -> PathBuf {
        self.folder.join(BUILT)
    }

    /// The build for tests, whose master is the bytes 0 to 31.
    pub fn file_with_known_master(&self) -> PathBuf {
        self.folder.join(BUILT_FOR_TESTS)
    }

    /// Writes the source, with its file for DKMS, into `folder`. Returns whether that has changed.
    pub fn write_source(folder: &Path) -> Result<bool, Error> {
        fs::create_dir_all(folder).at(folder)?;
        let differs = |(name, text): &&(&str, &str)| {
            fs::read_to_string(folder.join(name)).ok().as_deref() != Some(text)
        };
        let changed = Vec::from_iter(SOURCE.iter().filter(differs));
        let write = |(name, text): &&(&str, &str)| fs::write(folder.join(name), text).at(folder);
        changed
            .iter()
            .try_for_each(write)
            .map(|()| !changed.is_empty())
    }
}

/// Returns the folder in which to run `make`.
fn unpack_headers(apt: &Apt, package: &str) -> Result<PathBuf, Error> {
    let mut packages = vec![package.to_owned()];
    for needed in apt.needs(package)? {
        if needed.starts_with("linux-kbuild-") {
            // Its programs need libraries.
            packages.extend(apt.missing_for(&needed)?);
        }
        if needed.starts_with("linux-kbuild-") || needed.starts_with("linux-headers-") {
            packages.push(needed);
        }
    }
    packages.sort();
    packages.dedup();
    apt.unpack(&packages)?;

    // The makefile only includes the common one, from where that would be installed.
    let sources = apt.tree.join("usr/src");
    let makefile = sources.join(package).join("Makefile");
    let text = fs::read_to_string(&makefile).at(&makefile)?;
    let text = text.replace("/usr/src", &sources.to_string_lossy());
    fs::write(&makefile, text).at(&makefile)?;
    Ok(sources.join(package))
}

fn build(tree: &Path, headers: &Path, known_master: &str) -> Result<PathBuf, Error> {
    let folder = tree.join(format!("module-{known_master}"));
    KeyModule::write_source(&folder)?;
    let mut make = Command::new("make");
    // The variables of a make that runs this program mean other things to the kernel's.
    make.env_clear();
    make.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    make.env("LD_LIBRARY_PATH", tree.join("usr/lib/x86_64-linux-gnu"));
    make.arg("-C").arg(headers);
    make.arg(format!("M={}", folder.display()));
    make.arg(format!("KNOWN_MASTER={known_master}"));
    make.args(["KCFLAGS=-Werror", "CONFIG_DEBUG_INFO_BTF_MODULES="]);
    tool::bytes(&mut make)?;
    Ok(folder.join(BUILT))
}

/// The first word of the version that a bzImage's header points to.
fn release_of(kernel: &[u8]) -> String {
    let pointer = kernel.get(0x20E..).and_then(<[u8]>::first_chunk);
    let start = pointer.map_or(0, |bytes| usize::from(u16::from_le_bytes(*bytes)) + 0x200);
    let version = kernel.iter().skip(start).copied();
    let release = version.take_while(u8::is_ascii_graphic);
    release.map(char::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_is_carried_and_dkms_has_this_version() {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../host/module")).unwrap();
        for path in folder.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let is_source = [".c", ".h", ".S"].iter().any(|end| name.ends_with(end));
            let is_carried = SOURCE.iter().any(|(carried, _)| *carried == name);
            assert!(is_carried || !is_source || name.contains("mod"), "{name}");
        }
        let version = concat!("PACKAGE_VERSION=\"", env!("CARGO_PKG_VERSION"), "\"");
        assert!(SOURCE.iter().any(|(_, text)| text.contains(version)));
    }
}
