//! The host's side: the folders and files of one device.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::FsOptions;
use fuse_backend_rs::api::{Vfs, VfsOptions};
use fuse_backend_rs::passthrough::{Config, PassthroughFs};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How long the guest may go on with what it knows of a file, after the host has changed it.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// The size of the tag in the configuration space (5.11.4).
pub(super) const TAG_BYTES: usize = 36;
/// The crate numbers them with one byte, from 1.
const MOST_EXPORTS: usize = 255;
/// File systems that are views of the host's kernel, and so of this process's memory.
const OF_THE_KERNEL: [i64; 3] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
];

/// A folder or a file that the guest is given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// The name of its folder at the top of the file system. With none, it is the top.
    /// A file is alone in that folder.
    pub name: Option<String>,
    /// Where it is on the host.
    pub path: PathBuf,
    /// Whether the guest is kept from changing it.
    pub read_only: bool,
}

/// Why something cannot be shared.
#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    /// The guest could not name it.
    #[error("the tag {0:?} cannot be used. A tag has 1 to {TAG_BYTES} bytes, and no space.")]
    Tag(String),
    /// One device has too many.
    #[error("{0} shared folders and files are too many. Use at most {MOST_EXPORTS}.")]
    TooMany(usize),
    /// The path will not do.
    #[error("cannot share {0:?}: {1}")]
    Path(PathBuf, io::Error),
}

/// An export that is open.
pub(super) struct Root {
    pub(super) export: Export,
    /// What was named, which Landlock is told of.
    pub(super) target: File,
    /// The same, or the folder of a file.
    pub(super) folder: File,
    pub(super) device: u64,
    /// The name of a file in that folder.
    pub(super) only_file: Option<OsString>,
}

/// The exports of one device. Make one [`Device::share`](crate::Device::share) from it.
#[derive(Clone)]
pub struct Share {
    pub(super) tag: String,
    pub(super) roots: Arc<[Root]>,
    pub(super) files: Arc<Vfs>,
    /// A request is being served that no lock or wipe may change.
    pub(super) is_busy: Arc<AtomicBool>,
}

impl Share {
    /// Refuses a `tag` that a guest could not mount.
    pub fn check_tag(tag: &str) -> Result<(), ShareError> {
        let has_gap = tag.contains(|c: char| c.is_whitespace() || c.is_control());
        match (1..=TAG_BYTES).contains(&tag.len()) && !has_gap {
            true => Ok(()),
            false => Err(ShareError::Tag(tag.into())),
        }
    }

    /// Opens the `exports`, which the guest mounts together as `tag`.
    pub fn open(tag: &str, exports: &[Export]) -> Result<Self, ShareError> {
        Self::check_tag(tag)?;
        if exports.len() > MOST_EXPORTS {
            return Err(ShareError::TooMany(exports.len()));
        }
        allow_many_descriptors();
        let files = Vfs::new(VfsOptions {
            no_open: false,
            no_opendir: false,
            no_writeback: true,
            // READDIRPLUS is left out: it would keep a descriptor for every file that is listed.
            out_opts: FsOptions::ASYNC_READ
                | FsOptions::ATOMIC_O_TRUNC
                | FsOptions::AUTO_INVAL_DATA
                | FsOptions::BIG_WRITES
                | FsOptions::MAX_PAGES
                | FsOptions::PARALLEL_DIROPS
                | FsOptions::POSIX_ACL,
            ..VfsOptions::default()
        });
        let open = |export: &Export| {
            let root = Root::open(export).and_then(|root| root.mount_in(&files).map(|()| root));
            root.map_err(|cause| ShareError::Path(export.path.clone(), cause))
        };
        Ok(Self {
            tag: tag.into(),
            roots: exports.iter().map(open).collect::<Result<_, _>>()?,
            files: Arc::new(files),
            is_busy: Arc::default(),
        })
    }

    /// A handle on each folder or file, and whether it is read-only.
    pub fn places(&self) -> impl Iterator<Item = (&File, bool)> {
        self.roots
            .iter()
            .map(|root| (&root.target, root.export.read_only))
    }

    /// One of its paths, if a request is on its way there in a buffer that no lock or wipe changes.
    pub fn busy_at(&self) -> Option<&Path> {
        let root = self.roots.iter().min_by_key(|root| root.export.read_only);
        root.filter(|_| self.is_busy.load(SeqCst))
            .map(|root| &*root.export.path)
    }
}

/// Each file that the guest remembers takes one. With few, it is told to remember fewer.
fn allow_many_descriptors() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

impl Root {
    fn open(export: &Export) -> io::Result<Self> {
        let path = fs::canonicalize(&export.path)?;
        let target = File::from(rustix::fs::open(
            &path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        let about = target.metadata()?;
        let only_file = path
            .file_name()
            .filter(|_| about.is_file() && export.name.is_some());
        if !about.is_dir() && only_file.is_none() {
            return Err(io::ErrorKind::NotADirectory.into());
        } else if OF_THE_KERNEL.contains(&rustix::fs::fstatfs(&target)?.f_type) {
            return Err(io::Error::other("it is a view of the host's kernel"));
        }
        Ok(Self {
            folder: File::open(only_file.and(path.parent()).unwrap_or(&path))?,
            only_file: only_file.map(Into::into),
            export: export.clone(),
            device: about.dev(),
            target,
        })
    }

    fn mount_in(&self, files: &Vfs) -> io::Result<()> {
        let backend = PassthroughFs::<()>::new(Config {
            // It is opened again for each mount, when its path may lead elsewhere.
            root_dir: format!("/proc/self/fd/{}/.", self.folder.as_raw_fd()),
            attr_timeout: FRESH_FOR,
            entry_timeout: FRESH_FOR,
            do_import: false,
            use_host_ino: true,
            xattr: true,
            ..Config::default()
        })?;
        // An import clears the umask, which the threads of a process share unless one leaves.
        let import = || take_own_umask().and_then(|()| backend.import());
        let imported = std::thread::scope(|scope| scope.spawn(import).join());
        imported.expect("an import does not panic")?;
        let place = format!("/{}", self.export.name.as_deref().unwrap_or_default());
        files
            .mount(Box::new(backend), &place)
            .map(drop)
            .map_err(io::Error::other)
    }
}

/// Gives this thread a umask of 0. The guest has applied its own.
pub(super) fn take_own_umask() -> io::Result<()> {
    unshare(CloneFlags::CLONE_FS)?;
    rustix::process::umask(Mode::empty());
    Ok(())
}
