//! What is kept of a container between commands: one folder, which only root can enter.
//!
//! The proxy and the monitor each hold a lock on a file there for as long as they live.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use oci_spec::runtime::Hooks;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::error::{During, Error, Result, refuse};

pub(crate) const OCI_VERSION: &str = "1.1.0";
pub(crate) const API_SOCKET: &str = "api.sock";
pub(crate) const PROXY_SOCKET: &str = "proxy.sock";
/// The one folder that the proxy can reach.
pub(crate) const GUEST_FOLDER: &str = "guest";
/// In that folder.
pub(crate) const VSOCK: &str = "vsock";
/// It is empty until the container has been started.
pub(crate) const PROXY_LOCK: &str = "proxy.lock";
pub(crate) const MONITOR_LOCK: &str = "monitor.lock";
pub(crate) const LOG: &str = "log";
const RECORD: &str = "state.json";
/// Where the API sockets of a host's VMs are. A container's is linked there.
const SOCKETS: &str = "/run/cryptvmm";
const LINK_PREFIX: &str = "oci-";
const LONGEST_ID: usize = 200;
/// As much of an id as leaves the link's path short enough for a socket.
const ID_IN_LINK: usize = 75;

/// Where a container is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Its hooks are running.
    Creating,
    /// It waits for `start`.
    Created,
    /// Its command runs.
    Running,
    /// Its VM is paused or locked.
    Paused,
    /// It has ended.
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The specification's state of a container, with runc's additions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// The specification's version.
    pub oci_version: String,
    /// The container's id.
    pub id: String,
    /// Where it is in its life.
    pub status: Status,
    /// The proxy's pid, or 0 once that has ended.
    pub pid: i32,
    /// The bundle's folder.
    pub bundle: PathBuf,
    /// The image's folder.
    pub rootfs: PathBuf,
    /// When it was created, as RFC 3339 has it.
    pub created: String,
    /// The bundle's annotations.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) state: State,
    pub(crate) hooks: Hooks,
    /// The link to its API socket.
    pub(crate) link: PathBuf,
    pub(crate) cgroup: Option<Cgroup>,
}

pub(crate) struct Folder {
    pub(crate) id: String,
    pub(crate) path: PathBuf,
    open: File,
}

impl Folder {
    fn path_of(root: &Path, id: &str) -> Result<PathBuf> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        if !(1..=LONGEST_ID).contains(&id.len()) || !id.chars().all(is_plain) || id.starts_with('.')
        {
            return refuse(format_args!(
                "{id:?} cannot be a container's id. Use 1 to {LONGEST_ID} letters, digits and _+-., \
                 with no dot first."
            ));
        }
        std::path::absolute(root.join(id)).during("find the current folder")
    }

    pub(crate) fn create(root: &Path, id: &str) -> Result<Self> {
        let (path, mut private) = (Self::path_of(root, id)?, DirBuilder::new());
        let made = private.mode(0o700).recursive(true).create(root);
        made.during(format_args!("make {}", root.display()))?;
        match private.recursive(false).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                refuse(format_args!("container {id} exists already"))
            }
            made => made.during(format_args!("make {}", path.display())),
        }?;
        let made = private.create(path.join(GUEST_FOLDER));
        made.during(format_args!("write to {}", path.display()))?;
        Self::open(root, id)
    }

    pub(crate) fn open(root: &Path, id: &str) -> Result<Self> {
        let (path, id) = (Self::path_of(root, id)?, id.to_owned());
        match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::Missing(id)),
            open => {
                let open = open.during(format_args!("open {}", path.display()))?;
                Ok(Self { id, path, open })
            }
        }
    }

    /// A path to `name` that is short enough for a socket, however long the folder's own is.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.open.as_raw_fd()).into()
    }

    pub(crate) fn vsock(&self) -> PathBuf {
        self.file(GUEST_FOLDER).join(VSOCK)
    }

    /// Closes the folder, which leads to the rest of the host, and keeps `other` in its place.
    pub(crate) fn forget(&mut self, other: File) {
        self.open = other;
    }

    pub(crate) fn api(&self) -> control::Client {
        control::Client::new(self.file(API_SOCKET))
    }

    /// Holds the lock `name` until the file is dropped.
    pub(crate) fn hold(&self, name: &str) -> Result<File> {
        let file = File::create(self.file(name)).and_then(|file| file.lock().map(|()| file));
        file.during(format_args!("lock {name}"))
    }

    pub(crate) fn is_held(&self, name: &str) -> bool {
        File::open(self.file(name)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub(crate) fn await_release(&self, name: &str) {
        let _ = File::open(self.file(name)).and_then(|file| file.lock_shared());
    }

    pub(crate) fn save(&self, record: &Record) -> Result<()> {
        let json = serde_json::to_vec(record).during("save the state")?;
        replace(&self.file(RECORD), &json).during("save the state")
    }

    /// The record, with the present status.
    pub(crate) fn load(&self) -> Result<Record> {
        let json = match fs::read(self.file(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::Missing(self.id.clone()))
            }
            read => read.during("read the state"),
        };
        let mut record: Record = serde_json::from_slice(&json?).during("read the state")?;
        if !self.is_held(PROXY_LOCK) {
            (record.state.status, record.state.pid) = (Status::Stopped, 0);
        } else if fs::metadata(self.file(PROXY_LOCK)).is_ok_and(|about| about.len() > 0) {
            record.state.status = if self.is_paused() {
                Status::Paused
            } else {
                Status::Running
            };
        }
        Ok(record)
    }

    fn is_paused(&self) -> bool {
        let reply = self
            .api()
            .call_within("GET", "/", "", Some(Duration::from_secs(10)));
        let about = serde_json::from_str::<serde_json::Value>(&reply.unwrap_or_default());
        about.is_ok_and(|about| about["state"] == "Paused")
    }

    /// Two engines may each have a container with this id, so the name also has a hash of the folder.
    pub(crate) fn unique_name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.path.hash(&mut hasher);
        format!("{:.ID_IN_LINK$}.{:08x}", self.id, hasher.finish() >> 32)
    }

    pub(crate) fn link(&self) -> PathBuf {
        Path::new(SOCKETS).join(format!("{LINK_PREFIX}{}.sock", self.unique_name()))
    }

    pub(crate) fn publish_api(&self) -> Result<()> {
        let _ = fs::remove_file(self.link());
        fs::create_dir_all(SOCKETS)
            .and_then(|()| symlink(self.path.join(API_SOCKET), self.link()))
            .during(format_args!("link the API socket in {SOCKETS}"))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.path).during(format_args!("remove {}", self.path.display()))
    }
}

/// Writes `path` so that it is never seen half written.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(".partial");
    fs::write(&partial, contents).and_then(|()| fs::rename(&partial, path))
}

/// The link to the API socket of the running container whose id is `wanted`, or starts so.
pub(crate) fn link_of(wanted: &str) -> Result<Option<PathBuf>> {
    find_link(SOCKETS.as_ref(), wanted)
}

fn find_link(folder: &Path, wanted: &str) -> Result<Option<PathBuf>> {
    let with_id = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (id, _) = name
            .strip_prefix(LINK_PREFIX)?
            .strip_suffix(".sock")?
            .rsplit_once('.')?;
        Some((id.to_owned(), entry.path()))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let wanted = wanted.get(..ID_IN_LINK).unwrap_or(wanted);
    only_match(wanted, entries.filter_map(with_id))
}

/// What goes with the id `wanted`, or else with the only id that starts so.
pub(crate) fn only_match<T>(
    wanted: &str,
    all: impl Iterator<Item = (String, T)>,
) -> Result<Option<T>> {
    let found = all.filter(|(id, _)| id.starts_with(wanted) && !wanted.is_empty());
    let mut found: Vec<_> = found.collect();
    if found.iter().any(|(id, _)| id == wanted) {
        found.retain(|(id, _)| id == wanted);
    }
    match found.len() {
        0 | 1 => Ok(found.pop().map(|(_, one)| one)),
        count => refuse(format_args!(
            "{count} containers match {wanted:?}. Give more of the id, or its socket in {SOCKETS}."
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_id_has_a_link_that_can_be_connected_to() {
        let (root, id) = (tempfile::tempdir().unwrap(), "a".repeat(LONGEST_ID));
        let link = Folder::create(root.path(), &id).unwrap().link();
        assert!(std::os::unix::net::SocketAddr::from_pathname(&link).is_ok());
        let copy = root.path().join(link.file_name().unwrap());
        File::create(&copy).unwrap();
        assert_eq!(find_link(root.path(), &id).unwrap(), Some(copy));
    }

    #[test]
    fn a_container_is_found_by_its_id_or_a_start_that_only_it_has() {
        let folder = tempfile::tempdir().unwrap();
        for name in [
            "oci-web.1.sock",
            "oci-web.2.2.sock",
            "oci-db.3.sock",
            "dx.sock",
        ] {
            File::create(folder.path().join(name)).unwrap();
        }
        let find = |id| find_link(folder.path(), id).map_err(|error| error.to_string());
        let path = |id| find(id).unwrap().unwrap();
        assert!(path("web").ends_with("oci-web.1.sock"));
        assert!(path("web.2").ends_with("oci-web.2.2.sock"));
        assert!(path("d").ends_with("oci-db.3.sock"));
        assert!(find("w").unwrap_err().contains("2 containers"));
        assert_eq!([find(""), find("x")], [Ok(None), Ok(None)]);
    }
}
