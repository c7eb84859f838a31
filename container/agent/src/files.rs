//! Paths and mounts.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::error::{Answer, During};

/// Where `path` leads for a process whose root is `root`. It need not exist.
pub fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let (mut found, mut rest, mut links) = (root.to_owned(), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let mut start = PathBuf::new();
        match parts.next() {
            None => return Ok(found),
            Some(Component::RootDir) => found = root.into(),
            Some(Component::ParentDir) if found != root => _ = found.pop(),
            Some(Component::Normal(name)) => match fs::read_link(found.join(name)) {
                Ok(_) if links == 40 => return Err(rustix::io::Errno::LOOP.into()),
                Ok(target) => (start, links) = (target, links + 1),
                Err(_) => found.push(name),
            },
            Some(_) => {}
        }
        rest = start.join(parts.as_path());
    }
}

/// Mounts a file system on a folder, which is made if it is missing.
pub fn mount_new(
    kind: &str,
    source: &str,
    path: impl AsRef<Path>,
    flags: MountFlags,
    data: &str,
) -> Answer<()> {
    let path = path.as_ref();
    let attempt = || -> io::Result<()> {
        fs::create_dir_all(path)?;
        Ok(mount::mount(
            source,
            path,
            kind,
            flags,
            &*CString::new(data)?,
        )?)
    };
    attempt().during(format_args!("mount {kind} ({data}) from {source}"))
}

/// Shows `source` at `path` too, which is made if it is missing.
pub fn bind(source: &Path, path: &Path, flags: MountFlags) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir_all(path)?;
    } else if !path.exists() {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        File::create(path)?;
    }
    mount::mount_bind_recursive(source, path)?;
    Ok(mount::mount_remount(path, MountFlags::BIND | flags, "")?)
}

/// Takes the mount at `path`, and all in it, out of every mount namespace.
pub fn remove_mount(path: &Path) -> io::Result<()> {
    if !path.exists() {
        return Ok(());
    }
    // It may never have been mounted.
    let _ = mount::unmount(path, UnmountFlags::DETACH);
    fs::remove_dir(path)
}

/// Each is a file under `/proc/sys`, with its value.
pub fn set_sysctls(all: &[(String, String)]) -> Answer<()> {
    all.iter().try_for_each(|(name, value)| {
        fs::write(format!("/proc/sys/{name}"), value).during(format_args!("set sysctl {name}"))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_of_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir(root.join("etc")).unwrap();
        for (link, target) in [("abs", "/run"), ("up", "../../../run/x"), ("self", "self")] {
            symlink(target, root.join("etc").join(link)).unwrap();
        }
        for (path, end) in [
            ("/etc/abs/a", "run/a"),
            ("etc/up", "run/x"),
            ("/../a/./b", "a/b"),
        ] {
            assert_eq!(resolve(root, path.as_ref()).unwrap(), root.join(end));
        }
        assert!(resolve(root, "/etc/self".as_ref()).is_err());
    }
}
