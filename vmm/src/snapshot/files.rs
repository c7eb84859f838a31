//! A snapshot's two files. All is in the memory file, and the other is the same for every snapshot
//! of a version. So one rename replaces a snapshot, and a crash cannot leave half of each.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{SnapshotError, VERSION};

const MARKER: &str = "cryptvmm snapshot, version ";

fn marker() -> String {
    format!("{MARKER}{VERSION}\nThe machine's state is in the memory file, encrypted.\n")
}

pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> SnapshotError {
    let path = path.to_owned();
    move |cause| SnapshotError::File(path.clone(), cause)
}

/// Looks before it opens, which would wait for ever on a pipe.
pub(super) fn open(path: &Path) -> Result<File, SnapshotError> {
    (path
        .metadata()
        .and_then(regular)
        .and_then(|()| File::open(path)))
    .map_err(at(path))
}

fn regular(found: fs::Metadata) -> io::Result<()> {
    (found.is_file().then_some(())).ok_or_else(|| io::Error::other("it is not a regular file"))
}

/// The format's version, from the file at a snapshot's `snapshot_path`.
pub fn version_of(path: &Path) -> Result<u32, SnapshotError> {
    let mut bytes = Vec::new();
    (open(path)?.take(4096).read_to_end(&mut bytes)).map_err(at(path))?;
    let text = String::from_utf8_lossy(&bytes);
    let version = text
        .strip_prefix(MARKER)
        .and_then(|rest| rest.split_once('\n'));
    let version = version.and_then(|(number, _)| number.parse().ok());
    let version = version.filter(|&version| version > VERSION || text == marker());
    let why = "it is cut short, damaged, or not the snapshot_path of a cryptvmm snapshot. \
               Firecracker's own snapshots cannot be loaded.";
    version.ok_or_else(|| at(path)(io::Error::other(why)))
}

/// Refuses to replace a file that has anything but a snapshot in it.
pub(crate) fn check_replaceable(path: &Path) -> Result<(), SnapshotError> {
    let is_empty = |found: fs::Metadata| found.is_file() && found.len() == 0;
    if path.metadata().map_or(true, is_empty) {
        return Ok(());
    }
    match memory_backend::Snapshot::open(open(path)?) {
        Err(memory_backend::SnapshotError::NotASnapshot) => Err(at(path)(io::Error::other(
            "it exists, and is no snapshot. Remove it, or choose another name.",
        ))),
        _ => Ok(()),
    }
}

/// Has `save` fill a new memory file, and then puts that and any marker in place.
pub(crate) fn replace<E: From<SnapshotError>>(
    (marker_path, memory_path): (Option<&Path>, &Path),
    save: impl FnOnce(File) -> Result<(), E>,
) -> Result<(), E> {
    let mut small = marker_path.map(Draft::new).transpose()?.zip(marker_path);
    let memory = Draft::new(memory_path)?;
    if let Some((small, path)) = &mut small {
        if small.target == memory.target {
            return Err(SnapshotError::SamePath.into());
        }
        (small.file.write_all(marker().as_bytes())).map_err(at(path))?;
    }
    save(memory.file.as_file().try_clone().map_err(at(memory_path))?)?;
    // The marker first: if that fails, the snapshot before is still there.
    (small.into_iter()).try_for_each(|(small, path)| small.commit().map_err(at(path)))?;
    Ok(memory.commit().map_err(at(memory_path))?)
}

/// A file of mode 0600 beside its target. Dropping it removes it.
struct Draft {
    file: NamedTempFile,
    target: PathBuf,
    folder: File,
}

impl Draft {
    fn new(path: &Path) -> Result<Self, SnapshotError> {
        Self::beside(path).map_err(at(path))
    }

    fn beside(path: &Path) -> io::Result<Self> {
        // A link keeps pointing to the snapshot.
        let path = match path.canonicalize() {
            Ok(real) => real.metadata().and_then(regular).map(|()| real)?,
            Err(_) => std::path::absolute(path)?,
        };
        let (folder, name) =
            (path.parent().zip(path.file_name())).ok_or(io::ErrorKind::IsADirectory)?;
        let folder = folder.canonicalize()?;
        Ok(Self {
            file: NamedTempFile::with_prefix_in(".cryptvmm-saving-", &folder)?,
            target: folder.join(name),
            folder: File::open(folder)?,
        })
    }

    fn commit(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.target)?;
        self.folder.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn save(marker: &Path, memory: &Path, text: &str) -> Result<(), SnapshotError> {
        replace((Some(marker), memory), |mut file| {
            file.write_all(text.as_bytes()).unwrap();
            let full = || at(memory)(io::ErrorKind::StorageFull.into());
            (text != "fails").then_some(()).ok_or_else(full)
        })
    }

    #[test]
    fn a_save_that_fails_leaves_the_snapshot_before_it_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let [marker, memory, link] = ["a, é", "memory", "link"].map(|n| folder.path().join(n));
        save(&marker, &memory, "first").unwrap();
        std::os::unix::fs::symlink(&memory, &link).unwrap();
        save(&marker, &link, "second").unwrap();
        for (marker, memory, named) in [
            (&*marker, &*memory, "no storage space"),
            (&link, &memory, "the same file"),
            (&marker, folder.path(), "not a regular file"),
            (&marker.join("x"), &memory, "Not a directory"),
        ] {
            let message = save(marker, memory, "fails").unwrap_err().to_string();
            assert!(message.contains(named), "{message}");
        }
        assert_eq!(fs::read(&memory).unwrap(), b"second");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
        assert_eq!(version_of(&marker).unwrap(), 1);
    }

    #[test]
    fn the_marker_of_version_1_is_read_for_ever() {
        let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/marker-v1");
        assert_eq!(version_of(stored.as_ref()).unwrap(), 1);
    }

    #[test]
    fn any_cut_or_change_of_the_marker_is_noticed() {
        let (file, whole) = (NamedTempFile::new().unwrap(), marker().into_bytes());
        let version = |bytes: &[u8]| fs::write(&file, bytes).map(|()| version_of(file.path()).ok());
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            assert_eq!(
                [&whole[..at], &changed].map(|b| version(b).unwrap()),
                [None; 2]
            );
        }
        assert_eq!(version(b"cryptvmm snapshot, version 2\n").unwrap(), Some(2));
    }
}
