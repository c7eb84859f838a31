//! What is kept of a container between commands: one folder, which only root can enter.
//!
//! The proxy and the monitor each hold a lock on a file there for as long as they live.

mod find;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oci_spec::runtime::Hooks;
use serde::{Deserialize, Serialize};

use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::error::{During, Error, Result, refuse};
pub(crate) use find::{all_known, find_in_pod, find_running, only_match};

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
/// In the folder of a pod's VM: where its containers ask to be let in.
pub(crate) const POD_SOCKET: &str = "pod.sock";
/// It exists while a container is frozen in a VM that runs.
pub(crate) const FROZEN: &str = "frozen";
/// A link to the folder of the pod's VM.
const POD: &str = "pod";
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
    /// What its engine calls it.
    #[serde(default)]
    pub(crate) name: Option<String>,
    /// What its pod is called, if it shares the VM of one.
    #[serde(default)]
    pub(crate) pod: Option<String>,
    /// The folders that it has as they are. A volume made in one would show it ciphertext.
    #[serde(default)]
    pub(crate) shared: Vec<PathBuf>,
    /// The file of each disk that outlasts it, and whether it can write to that.
    #[serde(default)]
    pub(crate) disks: Vec<(PathBuf, bool)>,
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

    pub(crate) fn agent(&self) -> Agent {
        let (vsock, id) = (self.vsock(), self.id.clone());
        Agent { vsock, id }
    }

    /// The id of the folder of its pod's VM.
    pub(crate) fn pod(&self) -> Option<String> {
        let target = fs::read_link(self.file(POD)).ok()?;
        Some(target.file_name()?.to_str()?.into())
    }

    /// Keeps the folder of that VM for as long as this one is there.
    pub(crate) fn belong_to(&self, pod: &str) -> Result<()> {
        symlink(Path::new("..").join(pod), self.file(POD)).during("link to the pod")
    }

    /// The same, and takes that VM's sockets and its log for its own.
    pub(crate) fn move_into(&self, pod: &str) -> Result<()> {
        self.belong_to(pod)?;
        let link = |name| symlink(Path::new(POD).join(name), self.file(name));
        fs::remove_dir(self.file(GUEST_FOLDER))
            .and_then(|()| {
                [GUEST_FOLDER, API_SOCKET, LOG]
                    .into_iter()
                    .try_for_each(link)
            })
            .during("link to the pod")
    }

    /// Takes the guest's connections to this vsock port.
    pub(crate) fn listen_to_guest(&self, port: u32) -> Result<UnixListener> {
        UnixListener::bind(format!("{}_{port}", self.vsock().display()))
            .during("listen for the guest")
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

    pub(crate) fn read_record(&self) -> Result<Record> {
        let json = match fs::read(self.file(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::Missing(self.id.clone()))
            }
            read => read.during("read the state"),
        };
        serde_json::from_slice(&json?).during("read the state")
    }

    /// The record, with the present status.
    pub(crate) fn load(&self) -> Result<Record> {
        let mut record = self.read_record()?;
        if !self.is_held(PROXY_LOCK) {
            (record.state.status, record.state.pid) = (Status::Stopped, 0);
        } else if fs::metadata(self.file(PROXY_LOCK)).is_ok_and(|about| about.len() > 0) {
            record.state.status = if self.file(FROZEN).exists() || self.is_paused() {
                Status::Paused
            } else {
                Status::Running
            };
        }
        Ok(record)
    }

    /// Whether its VM is paused or locked.
    pub(crate) fn is_paused(&self) -> bool {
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

/// The id of the folder for the VM of the pod that has this network namespace.
pub(crate) fn folder_of_pod(network: &Path) -> Result<String> {
    let about = fs::metadata(network).during(format_args!("find the namespace {network:?}"))?;
    Ok(format!("pod.{}", about.ino()))
}

/// Writes `path` so that it is never seen half written.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(".partial");
    fs::write(&partial, contents).and_then(|()| fs::rename(&partial, path))
}
