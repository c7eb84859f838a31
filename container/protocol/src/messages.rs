//! The messages. Whatever needs a decision has been decided on the host.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Tables;

/// How many bytes a termination message has at most.
pub const LAST_WORDS: usize = 4096;

/// A result, or why there is none.
pub type Answer<T> = Result<T, Reason>;

/// Why another process failed, in words for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reason(String);

impl Reason {
    /// One with these words.
    pub fn new(words: impl fmt::Display) -> Self {
        Self(words.to_string())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(to)
    }
}

/// A place for a device, by its number among the VM's virtio devices.
pub type Bay = usize;

/// What all containers of a VM share.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// What the engine has set up for them.
    pub network: Network,
    /// Those of their pod: files under `/proc/sys`, and their values.
    pub sysctls: Vec<(String, String)>,
}

/// Where a container's devices are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Devices {
    /// The disk that has its image and the mounts that are served.
    pub served: Bay,
    /// Its layer and its volumes.
    pub kept: Vec<Bay>,
    /// Those among them that have yet to be formatted.
    pub blank: Vec<Bay>,
    /// The disk for the writes that need not last.
    pub scratch: Option<Bay>,
    /// Its shared folders.
    pub share: Option<Bay>,
}

impl Devices {
    /// Each bay.
    pub fn all(&self) -> impl Iterator<Item = Bay> {
        let single = [Some(self.served), self.scratch, self.share];
        single.into_iter().flatten().chain(self.kept.clone())
    }
}

/// All of a container but its processes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Container {
    /// Its id, which is fit for the name of a file.
    pub id: String,
    /// Where its devices are.
    pub devices: Devices,
    /// Whether it has its pod's IPC namespace, and not one of its own.
    pub shares_ipc: bool,
    /// The same for the namespace of processes.
    pub shares_pids: bool,
    /// Its host name.
    pub hostname: String,
    /// Its NIS domain.
    pub domainname: Option<String>,
    /// Whether its root takes no writes.
    pub read_only: bool,
    /// The disk that has the writes to its root, if they were or are to be kept.
    pub layer: Option<Layer>,
    /// The disks that its mounts name.
    pub volumes: Vec<Volume>,
    /// In order.
    pub mounts: Vec<Mount>,
    /// A file of its own that gets its output, in place of the engine.
    pub output: Option<PathBuf>,
    /// Nodes for devices of the guest's own: the path, the major and the minor.
    pub nodes: Vec<(PathBuf, u32, u32)>,
    /// Paths to hide.
    pub masked_paths: Vec<PathBuf>,
    /// Paths to make read-only.
    pub read_only_paths: Vec<PathBuf>,
    /// Files under `/proc/sys`, and their values.
    pub sysctls: Vec<(String, String)>,
    /// Files of its cgroup, and their values.
    pub limits: Vec<(String, String)>,
    /// The filter of its system calls, unless this is empty.
    pub seccomp: Vec<Instruction>,
}

/// What a container has written over its image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Which of [`Devices::kept`].
    pub disk: usize,
    /// Whether it has just been made.
    pub is_new: bool,
    /// If not, it only lies between the image and the scratch disk.
    pub takes_writes: bool,
}

/// A disk with a file system that lasts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// Which of [`Devices::kept`].
    pub disk: usize,
    /// Where it is first mounted.
    pub place: PathBuf,
    /// Whether the disk takes no writes.
    pub read_only: bool,
    /// If not, it has a size, and is formatted and filled from the image if it is blank.
    pub grows: bool,
    /// What to copy into it.
    pub filling: Option<Filling>,
    /// The group that all its files are to get.
    pub group: Option<u32>,
}

/// What a volume is given. Each name is that of an entry of the served disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Filling {
    /// What the image has at its place, with that folder's owner and mode.
    Image {
        /// The folder whose owner and mode it gets if the image has none there.
        folder: Option<String>,
        /// Whether it gets those in any case.
        keeps_owner: bool,
    },
    /// The files of this folder, and its owner and mode.
    Folder(String),
    /// The files alone, beside those that it has. One that it has with other content is refused.
    More(String),
}

/// The fields of a `struct sock_filter`.
pub type Instruction = (u16, u8, u8, u32);

/// One mount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// Where, in the container.
    pub destination: PathBuf,
    /// What.
    pub source: Source,
    /// A path in that, if it is not mounted whole.
    pub part: Option<PathBuf>,
    /// The flags of `mount(2)`.
    pub flags: u32,
}

/// What is mounted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// A file system of the guest's kernel.
    Kernel {
        /// Its type.
        kind: String,
        /// Its options.
        data: String,
        /// Whether it starts with a copy of what it covers.
        copy_up: bool,
    },
    /// This entry of the served disk.
    Served(String),
    /// The same, with writes going to the scratch disk.
    Ephemeral(String),
    /// The volume that is this one of [`Devices::kept`].
    Volume(usize),
    /// A tmpfs that the containers of a pod share.
    PodsMemory {
        /// Fit for a file.
        name: String,
        /// Those that it is made with.
        options: String,
    },
    /// This path among the shared folders.
    Shared(PathBuf),
}

/// A network namespace of the host, as the guest is to copy it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    /// One for each of the VM's network devices.
    pub interfaces: Vec<Interface>,
    /// With the guest's indexes.
    pub tables: Tables,
    /// Files under `/proc/sys`, and their values.
    pub sysctls: Vec<(String, String)>,
    /// Whether Docker's resolver is on its loopback.
    pub has_resolver: bool,
}

/// A network interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    /// In the guest, whose kernel numbers the devices in order, after loopback.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its MTU.
    pub mtu: u32,
}

/// The last message to the agent: end all processes, and write out the layers and the volumes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Halt;

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// The program and its arguments.
    pub args: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    /// Its working directory.
    pub cwd: PathBuf,
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its other groups.
    pub groups: Vec<u32>,
    /// Its umask.
    pub umask: u32,
    /// Its capabilities.
    pub capabilities: Capabilities,
    /// The kernel's number of each limit, its soft value and its hard one.
    pub rlimits: Vec<(u32, u64, u64)>,
    /// Whether it can gain no privileges.
    pub no_new_privileges: bool,
    /// How readily the guest's kernel kills it for memory.
    pub oom_score_adj: i32,
    /// The first size of its terminal, if it has one.
    pub terminal: Option<Size>,
}

/// The five sets, as the kernel's bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

/// A terminal's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// The first message on a connection to the agent, beside the id of the container that it is for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Takes up the devices, and formats those that are new. It reads nothing of the container's.
    Prepare(Devices),
    /// Makes the container.
    Make(Box<Container>),
    /// Ends its processes, writes out its disks, and lets go of these bays, which no other needs.
    Remove(Vec<Bay>),
    /// Stops its processes, or lets them go on.
    Freeze(bool),
    /// Starts a process. The first is the container's own. The answer is a [`Started`].
    Run(Process),
    /// Makes the connection a stream, 0 to 2, of the process with this number.
    Attach(u32, u8),
    /// Asks for a [`Listed`] of each process.
    List,
    /// Asks what a container that runs has at this path. The answer is a [`Seen`], or an error's number.
    Look(String),
    /// Asks for the last [`LAST_WORDS`] bytes of the file that is this [`Source::Ephemeral`].
    LastWords(String),
    /// Asks for its [`Usage`].
    Usage,
    /// Makes the connection one to this TCP port of the guest's loopback, or closes it.
    Connect(u16),
    /// Has the container's files read or written.
    Errand(Errand),
}

/// Something to do with the container's files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Errand {
    /// Gives this folder or file as a tar archive.
    Export(PathBuf),
    /// Unpacks one into this folder.
    Import(PathBuf),
    /// Gives a line for each path that differs from the image.
    Diff,
}

/// What came of [`Request::Run`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Started {
    /// It runs, under this number. An [`Exited`] follows.
    Running(u32),
    /// The program cannot be run: the status that a shell would give, and the reason.
    NotExecuted(u8, String),
    /// Its surroundings could not be made.
    Failed(Reason),
}

/// For a process that runs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// Sends it this signal.
    Signal(i32),
    /// Sends this signal to every process of the container.
    SignalAll(i32),
    /// Resizes its terminal.
    Resize(Size),
}

/// How a process has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exited {
    /// Its exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Whether it was killed, in a container whose memory has run out.
    pub is_out_of_memory: bool,
}

/// A process, as the container sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listed {
    /// Its number.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
    /// Its program's name.
    pub name: String,
}

/// What a container uses, under the names that its cgroup has for that. No limit is `u64::MAX`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Usage {
    pub usage_usec: u64,
    pub user_usec: u64,
    pub system_usec: u64,
    pub memory_current: u64,
    pub memory_max: u64,
    pub anon: u64,
    pub file: u64,
    pub inactive_file: u64,
    pub pids_current: u64,
    pub pids_max: u64,
}

/// A file, a folder, a link or a device.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seen {
    /// As `stat` gives it.
    pub mode: u32,
    /// Likewise.
    pub rdev: u32,
    /// The start of a file, a link's target, or a folder's names with a zero after each.
    pub content: Vec<u8>,
}
