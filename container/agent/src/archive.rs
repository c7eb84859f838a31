//! Packs files into a tar archive and unpacks one, with all that each file has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, StatxAttributes, StatxFlags, major, makedev, minor,
};
use tar::{Archive, Builder, EntryType, Header, HeaderMode};

use crate::covered::Covered;

/// Names the file in an error.
fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

struct Packer<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
}

/// A folder's contents, or a file under its own name. The root is packed without its mounts.
/// `absent` are mounts that the container would have.
pub fn pack(path: &Path, absent: &Covered, to: impl Write) -> io::Result<()> {
    absent.check(path)?;
    let real = fs::canonicalize(path).map_err(at(path))?;
    let is_root = real.parent().is_none();
    if !is_root {
        absent.check(&real).and(absent.check_inside(&real))?;
    }
    let name = path
        .file_name()
        .filter(|_| !real.is_dir())
        .unwrap_or(".".as_ref());
    let mut packer = Packer {
        archive: Builder::new(to),
        linked: HashMap::new(),
    };
    let mut pending = vec![(real.clone(), PathBuf::from(name))];
    while let Some((path, name)) = pending.pop() {
        let mut add = || {
            let about = fs::symlink_metadata(&path)?;
            let is_mounted = is_root && path != real && is_mount_point(&path)?;
            if about.is_dir() || !is_mounted {
                packer.add(&path, &name, &about)?;
            }
            if about.is_dir() && !is_mounted {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    pending.push((entry.path(), name.join(entry.file_name())));
                }
            }
            io::Result::Ok(())
        };
        match add() {
            // The container has removed it since its folder was listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            added => added.map_err(at(&path))?,
        }
    }
    packer.archive.into_inner()?.flush()
}

fn is_mount_point(path: &Path) -> io::Result<bool> {
    let about = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    Ok(about.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

impl<W: Write> Packer<W> {
    fn add(&mut self, path: &Path, name: &Path, about: &Metadata) -> io::Result<()> {
        let (mut header, kind) = (Header::new_gnu(), FileType::from_raw_mode(about.mode()));
        header.set_metadata_in_mode(about, HeaderMode::Complete);
        header.set_mode(about.mode() & 0o7777);
        if kind == FileType::Socket {
            return Ok(());
        } else if about.nlink() > 1 && !about.is_dir() {
            match self.linked.entry((about.dev(), about.ino())) {
                Entry::Vacant(first) => _ = first.insert(name.into()),
                Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    return self.archive.append_link(&mut header, name, first.get());
                }
            }
        }
        // All that can fail for a file that has gone comes before any of it is written.
        let file = about.is_file().then(|| File::open(path)).transpose()?;
        let target = about
            .is_symlink()
            .then(|| fs::read_link(path))
            .transpose()?;
        let mut attributes = Vec::new();
        for name in xattr::list(path).into_iter().flatten() {
            let value = xattr::get(path, &name)?.unwrap_or_default();
            attributes.push((format!("SCHILY.xattr.{}", name.to_string_lossy()), value));
        }
        self.archive
            .append_pax_extensions(attributes.iter().map(|(name, value)| (&**name, &**value)))?;
        header.set_device_major(major(about.rdev()))?;
        header.set_device_minor(minor(about.rdev()))?;
        match (file, target) {
            (_, Some(target)) => self.archive.append_link(&mut header, name, target),
            (Some(file), _) => {
                let mut data = file.take(about.len());
                self.archive.append_data(&mut header, name, &mut data)?;
                match data.limit() {
                    0 => Ok(()),
                    _ => Err(io::Error::other("it has shrunk meanwhile")),
                }
            }
            _ => self.archive.append_data(&mut header, name, io::empty()),
        }
    }
}

/// Files that are in the way are replaced. The folder keeps its owner and mode unless it is new.
pub fn unpack(
    from: impl Read,
    (folder, is_new): (&Path, bool),
    absent: &Covered,
) -> io::Result<()> {
    absent.check(folder)?;
    let is_new = is_new || !folder.exists();
    let may_write = || Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?);
    fs::create_dir_all(folder)
        .and_then(|()| may_write())
        .map_err(at(folder))?;
    let mut archive = Archive::new(from);
    archive.set_preserve_ownerships(true);
    archive.set_preserve_permissions(true);
    archive.set_unpack_xattrs(true);
    // The crate's own words could quote what is no archive.
    let no_archive = |_| io::Error::other("the input is not a whole tar archive, or is compressed");
    let mut count = 0;
    for entry in archive.entries()? {
        let mut entry = entry.map_err(no_archive)?;
        let name = entry.path()?.into_owned();
        let mut unpack = || {
            let is_top = name
                .components()
                .all(|part| matches!(part.as_os_str().as_bytes(), b"." | b"/"));
            let path = folder.join(name.strip_prefix("/").unwrap_or(&name));
            match entry.header().entry_type().is_dir() {
                true if is_top && is_new => return entry.unpack(folder).map(drop),
                true => {}
                false => absent.check(&path)?,
            }
            if !entry.unpack_in(folder)? {
                return Err(io::Error::other("it leads out of the folder"));
            }
            make_special(entry.header(), &path)
        };
        unpack().map_err(at(&name))?;
        count += 1;
    }
    if count == 0 {
        return Err(io::Error::other("the input is empty"));
    }
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}

/// The crate unpacks a pipe or a device as an empty file.
fn make_special(header: &Header, path: &Path) -> io::Result<()> {
    let kind = match header.entry_type() {
        EntryType::Fifo => FileType::Fifo,
        EntryType::Char => FileType::CharacterDevice,
        EntryType::Block => FileType::BlockDevice,
        _ => return Ok(()),
    };
    let [major, minor] = [header.device_major(), header.device_minor()].map(|it| it.ok().flatten());
    let (about, device) = (
        fs::symlink_metadata(path)?,
        makedev(major.unwrap_or(0), minor.unwrap_or(0)),
    );
    fs::remove_file(path)?;
    rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?;
    std::os::unix::fs::chown(path, Some(about.uid()), Some(about.gid()))?;
    fs::set_permissions(path, about.permissions())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn sh(script: &str, folder: &Path) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn every_kind_of_file_comes_back_here_and_under_gnu_tar() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        sh(
            "mkdir -p a/deep gnu; cd a; seq 9999 >'é x'; ln 'é x' deep/same; ln -s /absent link; mkfifo pipe
            echo long >deep/$(printf %0200d 0); chmod 2750 deep; chmod 4711 'é x'; chmod 700 .",
            top,
        );
        pack(
            &top.join("a"),
            &Covered::default(),
            File::create(top.join("a.tar")).unwrap(),
        )
        .unwrap();
        sh("tar -C gnu -xpf a.tar; tar -C a -cf gnu.tar .", top);
        for name in ["a", "gnu"] {
            let archive = File::open(top.join(name).with_extension("tar")).unwrap();
            unpack(
                archive,
                (&top.join(format!("from-{name}")), false),
                &Covered::default(),
            )
            .unwrap();
        }
        let list = "find . -printf '%p %y %m %n %l\\n' | sort; cat deep/*";
        let lists = ["gnu", "from-a", "from-gnu"].map(|name| sh(list, &top.join(name)));
        assert_eq!(lists, [(); 3].map(|()| sh(list, &top.join("a"))));

        let whole = fs::read(top.join("a.tar")).unwrap();
        for bad in [&whole[..20_000], &[], &[b's'; 2000]] {
            let error = unpack(bad, (&top.join("bad"), false), &Covered::default()).unwrap_err();
            assert!(!error.to_string().contains("sss"), "{error}");
        }
    }
}
