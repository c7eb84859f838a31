//! Adds a folder's files to a volume that has others. None of those is replaced.

use std::fs;
use std::io;
use std::path::Path;

use container_protocol::have_same_content;

use crate::copy;

/// At the top of the volume. A file leaves it only once it is whole, so a merge that was cut short can
/// be done again.
const WAITING: &str = ".cryptvmm-moving";

pub fn merge(from: &Path, volume: &Path) -> io::Result<()> {
    check(from, volume, Path::new(""))?;
    let waiting = volume.join(WAITING);
    let _ = fs::remove_dir_all(&waiting);
    fs::create_dir(&waiting)?;
    copy::contents(from, &waiting)?;
    rustix::fs::syncfs(fs::File::open(volume)?)?;
    graft(&waiting, volume)?;
    fs::remove_dir_all(waiting)
}

fn check(from: &Path, volume: &Path, folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from.join(folder))? {
        let path = folder.join(entry?.file_name());
        match volume.join(&path).symlink_metadata() {
            Err(_) => {}
            Ok(_) if !have_same_content(&from.join(&path), &volume.join(&path))? => {
                return Err(io::Error::other(format!(
                    "it already has another {path:?}. Nothing was changed. Rename or remove the plaintext one"
                )));
            }
            Ok(about) if about.is_dir() => check(from, volume, &path)?,
            Ok(_) => {}
        }
    }
    Ok(())
}

fn graft(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let target = to.join(entry.file_name());
        match target.symlink_metadata() {
            Err(_) => fs::rename(entry.path(), target)?,
            Ok(about) if about.is_dir() => graft(&entry.path(), &target)?,
            Ok(_) => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn it_can_be_repeated_keeps_holes_and_changes_nothing_if_a_name_is_taken() {
        let [from, volume] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (from, volume) = (from.path(), volume.path());
        for (top, name) in [(from, "new"), (volume, "old")] {
            fs::create_dir(top.join("both")).unwrap();
            fs::write(top.join("both").join(name), name).unwrap();
        }
        fs::File::create(from.join("sparse"))
            .unwrap()
            .set_len(9 << 20)
            .unwrap();
        (0..2).for_each(|_| merge(from, volume).unwrap());
        let read = |name| fs::read_to_string(volume.join("both").join(name)).unwrap();
        assert_eq!(["new", "old"].map(read), ["new", "old"]);
        let sparse = volume.join("sparse").metadata().unwrap();
        assert_eq!((sparse.len(), sparse.blocks()), (9 << 20, 0));

        for name in ["both/old", "late"] {
            fs::write(from.join(name), "odd").unwrap();
        }
        assert!(
            merge(from, volume)
                .unwrap_err()
                .to_string()
                .contains("both/old")
        );
        assert_eq!(
            (read("old"), fs::read_dir(volume).unwrap().count()),
            ("old".into(), 2)
        );
    }
}
