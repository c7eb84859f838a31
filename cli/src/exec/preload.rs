//! Puts the library that the binary carries where the loader can find it.

use std::env::{temp_dir, var_os};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use process::launch::LIBRARY_PREFIX;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcryptvmm_preload.so"));

/// The file stays, for the program's children need it at every `exec`.
pub fn library() -> Result<PathBuf> {
    let user = geteuid();
    let set = |name| {
        var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let folders = [
        // Children of root's programs often run as other users, who cannot enter its home.
        user.is_root().then(|| "/var/cache/cryptvmm".into()),
        set("XDG_CACHE_HOME").map(|cache| cache.join("cryptvmm")),
        set("HOME").map(|home| home.join(".cache/cryptvmm")),
        Some(temp_dir().join(format!("cryptvmm-{user}"))),
    ];
    let mut failures = Vec::new();
    for folder in folders.into_iter().flatten() {
        match put_in(&std::path::absolute(&folder)?) {
            Ok(path) => return Ok(path),
            Err(cause) => failures.push(format!("{}: {cause}", folder.display())),
        }
    }
    bail!(
        "there is no folder for our library. Set XDG_CACHE_HOME. {}",
        failures.join("; ")
    )
}

fn put_in(folder: &Path) -> Result<PathBuf> {
    ensure!(
        !folder
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| b" :$".contains(byte)),
        "LD_PRELOAD cannot hold that name"
    );
    if !folder.exists() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
    }
    let about = fs::symlink_metadata(folder)?;
    let is_ours = about.is_dir() && about.uid() == geteuid().as_raw() && about.mode() & 0o022 == 0;
    ensure!(is_ours, "others could change what is in it");
    ensure!(
        !statvfs(folder)?.flags().contains(FsFlags::ST_NOEXEC),
        "it is mounted noexec"
    );

    let path = folder.join(format!("{LIBRARY_PREFIX}{}.so", env!("PRELOAD_HASH")));
    if !is_the_library(&path).unwrap_or(false) {
        crate::library::replace(&path, LIBRARY)?;
    }
    Ok(path)
}

/// The loader would skip a damaged one. It is read in pieces, since a buffer for all of it would add
/// a tenth to a program's start.
fn is_the_library(path: &Path) -> io::Result<bool> {
    let (mut file, mut buffer) = (File::open(path)?, [0; 32 << 10]);
    for piece in LIBRARY.chunks(buffer.len()) {
        file.read_exact(&mut buffer[..piece.len()])?;
        if buffer[..piece.len()] != *piece {
            return Ok(false);
        }
    }
    Ok(file.read(&mut buffer)? == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_library_is_replaced_and_an_unsafe_folder_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let cache = folder.path().join("cache");
        let path = put_in(&cache).unwrap();
        let changed = [&LIBRARY[1..], b"x"].concat();
        for damaged in [&LIBRARY[..9], &changed, &[LIBRARY, b"x"].concat()] {
            fs::write(&path, damaged).unwrap();
            assert!(fs::read(put_in(&cache).unwrap()).unwrap() == LIBRARY);
        }

        std::os::unix::fs::symlink(&cache, folder.path().join("link")).unwrap();
        assert!(put_in(&folder.path().join("link")).is_err());
        assert!(put_in(&folder.path().join("a b")).is_err());
        fs::set_permissions(&cache, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(put_in(&cache).is_err());
    }
}
