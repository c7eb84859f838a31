//! Lists a tree of the host. It follows no link, not even one that appears meanwhile.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2, readlinkat};

use crate::error::{During, Result};
use crate::kept;

/// The most files that are kept open, well within the usual limit of 1024.
const PINNED: usize = 512;
/// The most entries. Each takes some hundreds of bytes here.
const ENTRIES: usize = 4_000_000;

/// One inode.
#[derive(Default)]
pub(super) struct Node {
    pub(super) mode: u32,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) modified: (i64, i64),
    pub(super) device: u64,
    pub(super) links: u32,
    pub(super) attributes: Vec<(Vec<u8>, Vec<u8>)>,
    /// A folder's entries, with `.` and `..`, each with its index among the nodes.
    pub(super) entries: Vec<(Vec<u8>, usize)>,
    pub(super) content: Option<Content>,
}

pub(super) enum Content {
    Bytes(Vec<u8>),
    File(Arc<HostFile>),
}

impl Content {
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(file) => file.version.len,
        }
    }
}

#[derive(PartialEq)]
struct Version {
    inode: (u64, u64),
    len: u64,
    modified: (i64, i64),
}

impl Version {
    fn of(about: &Metadata) -> Self {
        Self {
            inode: (about.dev(), about.ino()),
            len: about.len(),
            modified: (about.mtime(), about.mtime_nsec()),
        }
    }
}

pub(super) struct HostFile {
    path: PathBuf,
    version: Version,
    pinned: Option<File>,
    /// Whether it belongs to the image, and not to a mount, which may hold secrets.
    pub(super) is_public: bool,
}

impl HostFile {
    /// Fails unless it is as the walk found it, for the guest would read a mix of two files.
    pub(super) fn open(&self) -> io::Result<File> {
        let attempt = || {
            let found = match &self.pinned {
                Some(file) => file.try_clone()?,
                None => locate(&self.path)?,
            };
            if Version::of(&found.metadata()?) != self.version {
                return Err(io::Error::other(
                    "it has changed since the container started",
                ));
            }
            File::open(path_to(&found))
        };
        attempt().inspect_err(|error| tracing::warn!("cannot serve {:?}: {error}", self.path))
    }
}

/// A handle on what is at `path`, which opens no device and waits for no pipe.
fn locate(path: &Path) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into())
}

fn path_to(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

#[derive(Default)]
struct Walk {
    nodes: Vec<Node>,
    /// The files that have other names too.
    linked: HashMap<(u64, u64), usize>,
    /// What is still to add: its parent, its name and its path.
    pending: Vec<(usize, Vec<u8>, PathBuf)>,
    entries: usize,
    may_pin: usize,
    is_public: bool,
}

/// The first node is the top folder.
pub(super) fn walk(entries: &[(&str, &Path)], pinned: &[(&str, &Path)]) -> Result<Vec<Node>> {
    let mut walk = Walk::default();
    walk.nodes.push(Node {
        mode: libc::S_IFDIR | 0o755,
        links: 2,
        entries: vec![(".".into(), 0), ("..".into(), 0)],
        ..Node::default()
    });
    for (group, may_pin, is_public) in [(entries, 0, true), (pinned, PINNED, false)] {
        (walk.may_pin, walk.is_public) = (may_pin, is_public);
        for &(name, path) in group {
            let real = fs::canonicalize(path).during(format_args!("read {path:?}"))?;
            walk.pending.push((0, name.into(), real));
            while let Some((parent, name, path)) = walk.pending.pop() {
                match walk.add(parent, name, &path) {
                    // It was removed after its folder had been listed.
                    Err(error) if error.kind() == io::ErrorKind::NotFound && parent != 0 => {}
                    added => added.during(format_args!("read {path:?}"))?,
                }
            }
        }
    }
    Ok(walk.nodes)
}

impl Walk {
    fn add(&mut self, parent: usize, name: Vec<u8>, path: &Path) -> io::Result<()> {
        self.entries += 1;
        if self.entries > ENTRIES {
            return Err(io::Error::other(format!(
                "the image and mounts have over {ENTRIES} files"
            )));
        }
        let handle = locate(path)?;
        let (about, next) = (handle.metadata()?, self.nodes.len());
        let inode = (about.dev(), about.ino());
        let index = self.linked.get(&inode).copied().unwrap_or(next);
        if index == next {
            let node = self.describe(handle, &about, path, parent)?;
            self.nodes.push(node);
        }
        if about.nlink() > 1 && !about.is_dir() {
            self.linked.insert(inode, index);
        }
        self.nodes[index].links += 1;
        self.nodes[parent].entries.push((name, index));
        self.nodes[parent].links += u32::from(about.is_dir());
        Ok(())
    }

    fn describe(
        &mut self,
        handle: File,
        about: &Metadata,
        path: &Path,
        parent: usize,
    ) -> io::Result<Node> {
        let (version, index) = (Version::of(about), self.nodes.len());
        let mut node = Node {
            mode: about.mode(),
            uid: about.uid(),
            gid: about.gid(),
            modified: version.modified,
            device: about.rdev(),
            ..Node::default()
        };
        node.attributes = attributes(&path_to(&handle))?;
        if about.is_dir() {
            (node.links, node.entries) = (1, vec![(".".into(), index), ("..".into(), parent)]);
            let names = fs::read_dir(path_to(&handle))?.map(|entry| Ok(entry?.file_name()));
            for name in names.collect::<io::Result<Vec<_>>>()? {
                if parent != 0 || !kept::is_ours(name.as_encoded_bytes()) {
                    let path = path.join(&name);
                    self.pending.push((index, name.into_vec(), path));
                }
            }
        } else if about.is_symlink() {
            let target = readlinkat(&handle, "", Vec::new())?;
            node.content = Some(Content::Bytes(target.into_bytes()));
        } else if about.is_file() && about.len() > 0 {
            let (path, pinned) = (path.into(), (self.may_pin > 0).then_some(handle));
            self.may_pin = self.may_pin.saturating_sub(1);
            node.content = Some(Content::File(Arc::new(HostFile {
                path,
                version,
                pinned,
                is_public: self.is_public,
            })));
        }
        Ok(node)
    }
}

/// Of the very file that `path`, a link in `/proc`, stands for.
fn attributes(path: &Path) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let names = match xattr::list_deref(path) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(Vec::new()),
        names => names?,
    };
    let with_value = |name: OsString| {
        let value = xattr::get_deref(path, &name).transpose()?;
        Some(value.map(|value| (name.into_vec(), value)))
    };
    names.filter_map(with_value).collect()
}
