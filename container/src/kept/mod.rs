//! What a container writes and its engine would keep. Each such place holds one encrypted disk.
//!
//! A new disk is a draft until the guest has formatted and filled it, so the file under the lasting
//! name is always whole. Any plaintext that went into it is removed only after that.

mod claims;
mod listing;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use control::host::HostRecipients;
use vmm::disk::NewDisk;

use crate::error::{During, Error, Result, refuse};
pub(crate) use claims::{Claims, PodsClaims};
pub(crate) use listing::{Listing, is_mount_point};

/// The disk in a volume's folder.
pub const VOLUME_FILE: &str = "cryptvmm.luks";
/// The disk in a container's root folder.
pub const LAYER_FILE: &str = "cryptvmm-layer.luks";
const DRAFT: &str = ".new";

/// Whether a file of this name, at the top of a folder, is such a disk or a draft of one.
pub(crate) fn is_ours(name: &[u8]) -> bool {
    let name = name.strip_suffix(b".partial").unwrap_or(name);
    let name = name.strip_suffix(DRAFT.as_bytes()).unwrap_or(name);
    [VOLUME_FILE, LAYER_FILE].map(str::as_bytes).contains(&name)
}

/// Whether `folder` has the disk `name`. A link is refused, since it could lead to another's disk.
pub(crate) fn holds(folder: &Path, name: &str) -> Result<bool> {
    let file = folder.join(name);
    match fs::symlink_metadata(&file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(false)
        }
        Ok(about) if !about.is_file() => refuse(format_args!("{file:?} must be a plain file")),
        about => about.map(|_| true).during(format_args!("read {file:?}")),
    }
}

/// One disk that outlasts the VM.
#[derive(Clone)]
pub(crate) struct Kept {
    /// With no link in it.
    pub(crate) file: PathBuf,
    /// Where the container has it.
    pub(crate) place: PathBuf,
    pub(crate) read_only: bool,
    /// Whether it has yet to be made.
    pub(crate) is_new: bool,
    /// The files beside it, which it holds once the container is made.
    pub(crate) plaintext: Listing,
    /// The `fsGroup` that its files get once the container is made.
    pub(crate) group: Option<u32>,
}

impl Kept {
    /// One that is there, with no files beside it.
    pub(crate) fn existing(file: PathBuf, place: &Path, read_only: bool) -> Self {
        let (place, is_new, plaintext) = (place.into(), false, Listing::default());
        Self {
            file,
            place,
            read_only,
            is_new,
            plaintext,
            group: None,
        }
    }

    /// What the VM opens.
    pub(crate) fn path(&self) -> PathBuf {
        let mut path = self.file.clone().into_os_string();
        path.push(if self.is_new { DRAFT } else { "" });
        path.into()
    }

    fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }

    /// Another container of the pod may have made it since the plan. Returns whether nothing is left to do.
    pub(crate) fn look_again(&mut self) -> bool {
        self.is_new &= !self.file.exists();
        if !self.plaintext.is_empty() && !Listing::has_any(self.folder()) {
            self.plaintext = Listing::default();
        }
        !self.is_new && self.plaintext.is_empty()
    }

    /// The kubelet applies an `fsGroup` to the only file that it sees, which then stays open to that
    /// group until the files inside have followed.
    pub(crate) fn look_for_a_group(&mut self) -> Option<u32> {
        let about = fs::metadata(&self.file).ok().filter(|_| !self.read_only);
        let is_given = fs::metadata(self.folder()).is_ok_and(|it| it.mode() & libc::S_ISGID != 0);
        let about = about.filter(|it| is_given && it.mode() & 0o060 == 0o060);
        self.group = about.map(|it| it.gid());
        self.group
    }

    /// Gives a draft its lasting name, and removes the plaintext.
    pub(crate) fn finish(&self) -> Result<()> {
        let folder = self.folder();
        if !self.plaintext.is_empty() && Listing::of(folder)? != self.plaintext {
            return refuse(format_args!(
                "the files in {folder:?} have changed while they were copied. None was removed."
            ));
        }
        let publish = || -> io::Result<()> {
            fs::rename(self.path(), &self.file)?;
            File::open(folder)?.sync_all()
        };
        if self.is_new {
            publish().during(format_args!("make {:?}", self.file))?;
        }
        if self.group.is_some() {
            fs::set_permissions(&self.file, Permissions::from_mode(0o600))
                .during(format_args!("change the mode of {:?}", self.file))?;
        }
        self.plaintext.remove_from(folder)
    }
}

/// Those who can open the new disks among `all`.
pub(crate) fn recipients(all: &[Kept]) -> Result<Vec<String>> {
    let new = Vec::from_iter(
        all.iter()
            .filter(|it| it.is_new)
            .map(|it| it.place.to_string_lossy()),
    );
    if new.is_empty() {
        return Ok(Vec::new());
    }
    match HostRecipients::read().map_err(|error| Error::Failed(error.to_string()))? {
        Some(recipients) => Ok(recipients.of_storage()),
        None => refuse(format_args!(
            "what is written to {new:?} cannot be kept until `cryptvmm setup` has given this host its \
             keys. To throw it away, use podman's --rm, or add to the annotation cryptvmm.ephemeral={}",
            new.join(":").escape_debug()
        )),
    }
}

/// The drafts of a container's new disks. Those that were not finished go with it.
#[derive(Default)]
pub(crate) struct Drafts(Vec<PathBuf>);

impl Drafts {
    /// The caller has claimed their folders.
    pub(crate) fn make(all: &[Kept]) -> Result<Self> {
        let disk = NewDisk {
            recipients: recipients(all)?,
            ..NewDisk::default()
        };
        let drafts = Self(all.iter().filter(|it| it.is_new).map(Kept::path).collect());
        for path in &drafts.0 {
            // One of a start that was cut short has nothing that is not elsewhere too.
            let _ = fs::remove_file(path);
            disk.create_growing(path)
                .map_err(|error| Error::Failed(error.to_string()))?;
        }
        Ok(drafts)
    }
}

impl Drop for Drafts {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}
