//! Finds the VMs, containers, programs and signers of the caller, or for root all there are.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use control::Client;
use control::host::{FOLDERS, Kind, read_socket_name};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, UCred};
use rustix::process::geteuid;
use serde::Serialize;

/// The usual place for sockets that are named by `--api-sock`. What has run since before an upgrade
/// has no other.
const NAMED_SOCKETS: &str = "/run/cryptvmm";
/// The processes for which the key module holds something.
const MODULE_USERS: &str = "/proc/cryptvmm-key";
/// A socket refuses for a moment after it is made. One that still does so is removed.
const STALE: Duration = Duration::from_secs(60);

/// A VM, a container, a program or a signer.
#[derive(Clone, Debug, Serialize)]
pub struct Member {
    /// Which of those.
    pub kind: Kind,
    /// It need not be unique.
    pub name: String,
    /// The process that serves its socket, or 0 if that is not known.
    pub pid: u32,
    /// That process's user.
    pub user: u32,
    /// For `cryptvmm ctl --api-sock`.
    pub socket: PathBuf,
}

impl Display for Member {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.kind.word(), self.name)
    }
}

impl Member {
    pub(crate) fn client(&self) -> Client {
        Client::new(&self.socket)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(
            server_of(&self.socket),
            Err(Errno::NOENT | Errno::CONNREFUSED)
        )
    }

    /// `None` if nothing serves the socket.
    fn at(socket: PathBuf, (kind, name): (Kind, &str), owner: u32) -> Option<Self> {
        let (pid, user) = match server_of(&socket) {
            Ok(server) => (server.pid.as_raw_pid().cast_unsigned(), server.uid.as_raw()),
            Err(Errno::NOENT | Errno::CONNREFUSED) => return None,
            // It is too busy to accept, and will be named if it stays so.
            Err(_) => (0, owner),
        };
        let name = name.into();
        Some(Self {
            kind,
            name,
            pid,
            user,
            socket,
        })
    }
}

/// It does not wait.
pub(crate) fn server_of(socket: &Path) -> Result<UCred, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let client = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&client, &SocketAddrUnix::new(socket)?)?;
    socket_peercred(client)
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn is_within_reach(owner: u32) -> bool {
    geteuid().is_root() || geteuid().as_raw() == owner
}

/// Remembers what it has found, and so gives each member once.
#[derive(Default)]
pub(crate) struct Search {
    /// The device and inode of each socket, which may be reached by several paths.
    sockets: HashSet<(u64, u64)>,
    servers: HashSet<u32>,
}

impl Search {
    /// Those in the usual folders.
    pub(crate) fn nearby(&mut self) -> Vec<Member> {
        let mut found = self.under(Path::new("/"));
        for entry in entries(NAMED_SOCKETS) {
            let path = entry.path();
            let Some(about) = path.metadata().ok().filter(|it| it.file_type().is_socket()) else {
                continue;
            };
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let label = name
                .strip_prefix("oci-")
                .map_or((Kind::Vm, &*name), |id| (Kind::Container, id));
            if is_within_reach(about.uid()) && self.sockets.insert((about.dev(), about.ino())) {
                let member = Member::at(path.clone(), label, about.uid());
                found.extend(member.filter(|it| it.pid == 0 || self.servers.insert(it.pid)));
            }
        }
        found
    }

    /// Those that have a root folder or a `/tmp` of their own, as in Firecracker's jail. Only root
    /// can look there.
    pub(crate) fn in_jails(&mut self) -> Vec<Member> {
        let is_ours = |process: &PathBuf| {
            let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
            let has_a_server = !["cryptvmm-wiper\n", "cryptvmm-pager\n"].contains(&&*name);
            has_a_server && (name.contains("cryptvmm") || name.contains("firecracker"))
        };
        let servers = self.servers.clone();
        let is_new = |entry: &fs::DirEntry| {
            let id = entry.file_name().to_string_lossy().parse();
            id.is_ok_and(|id| id != std::process::id() && !servers.contains(&id))
        };
        let processes = entries("/proc")
            .filter(|_| geteuid().is_root())
            .filter(is_new);
        let processes = processes.map(|entry| entry.path()).filter(is_ours);
        processes
            .flat_map(|process| self.under(&process.join("root")))
            .collect()
    }

    fn under(&mut self, root: &Path) -> Vec<Member> {
        let mut found = Vec::new();
        for (parent, start) in FOLDERS {
            let is_a_users = |entry: &fs::DirEntry| {
                let name = entry.file_name().into_string().unwrap_or_default();
                name.strip_prefix(start)
                    .is_some_and(|user| user.parse::<u32>().is_ok())
            };
            for folder in entries(root.join(&parent[1..])).filter(is_a_users) {
                let about = folder.metadata().ok().filter(fs::Metadata::is_dir);
                if let Some(owner) = about.map(|it| it.uid()).filter(|&it| is_within_reach(it)) {
                    found.extend(entries(folder.path()).filter_map(|it| self.admit(&it, owner)));
                }
            }
        }
        found
    }

    /// A link is not followed, since its user could point it at anything.
    fn admit(&mut self, entry: &fs::DirEntry, owner: u32) -> Option<Member> {
        let about = entry
            .metadata()
            .ok()
            .filter(|it| it.file_type().is_socket())?;
        let (file, id) = (entry.file_name(), (about.dev(), about.ino()));
        let label = read_socket_name(file.to_str()?).filter(|_| !self.sockets.contains(&id))?;
        let Some(member) = Member::at(entry.path(), label, owner) else {
            let is_stale = about.modified().ok()?.elapsed().ok()? > STALE;
            drop(is_stale.then(|| fs::remove_file(entry.path())));
            return None;
        };
        self.sockets.insert(id);
        self.servers.insert(member.pid);
        (member.user == owner).then_some(member)
    }
}

/// The caller's members, or for root all, by kind and name.
pub fn members() -> Vec<Member> {
    let mut search = Search::default();
    let mut all = search.nearby();
    all.extend(search.in_jails());
    all.sort_by(|a, b| (a.kind, &a.name, a.pid).cmp(&(b.kind, &b.name, b.pid)));
    all
}

/// The name of each other process of the caller's for which the key module holds something, unless
/// it `is_known`.
pub(crate) fn module_users(is_known: impl Fn(u32) -> bool) -> Vec<String> {
    let listed = fs::read_to_string(MODULE_USERS).unwrap_or_default();
    let ids = listed.lines().filter_map(|line| line.parse().ok());
    let name = |id: u32| {
        let command = fs::read(format!("/proc/{id}/comm")).ok()?;
        Some(format!(
            "process {id} ({})",
            String::from_utf8_lossy(command.trim_ascii_end())
        ))
    };
    let unknown = ids.filter(|&id| id != std::process::id() && !is_known(id));
    unknown.filter_map(name).collect()
}
