//! The socket that everything has by default, in a folder of its user's.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::socket::Socket;

/// A folder, and how the name of a user's folder in it starts. The user's number follows. The second
/// is for a host on which root has not made the first.
pub const FOLDERS: [(&str, &str); 2] = [("/run/cryptvmm.d", ""), ("/tmp", "cryptvmm-sockets-")];
/// With this a socket's path is short enough even by way of `/proc/PID/root`.
const LONGEST_NAME: usize = 36;

/// What has a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Under `cryptvmm run`, or in Firecracker's mode.
    Vm,
    /// Under an engine.
    Container,
    /// Under `cryptvmm exec`.
    Program,
    /// `cryptvmm signer serve`.
    Signer,
    /// `cryptvmm disk export` or `rekey`.
    Job,
}

impl Kind {
    /// What messages call it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Vm => "VM",
            Self::Container => "container",
            Self::Program => "program",
            Self::Signer => "signer",
            Self::Job => "job",
        }
    }
}

/// Listens where the host's commands look. If there is no such place, it warns.
pub fn enrol(kind: Kind, name: &str) -> Option<Socket> {
    let bind = |(parent, start): (&str, &str)| {
        let folder = own_folder(parent.as_ref(), start)?;
        Socket::bind(&folder.join(socket_name(kind, name))).map_err(io::Error::other)
    };
    let [first, second] = FOLDERS;
    let bound = bind(first).or_else(|cause| bind(second).map_err(|_| cause));
    let warn = |cause: &io::Error| {
        let (kind, folder) = (kind.word(), first.0);
        tracing::warn!(
            "`cryptvmm lock` cannot reach this {kind}, for lack of a socket in {folder}: {cause}"
        );
    };
    bound.inspect_err(warn).ok()
}

fn socket_name(kind: Kind, name: &str) -> String {
    // Ids alone would collide between pid namespaces.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let unique = std::process::id() ^ now.subsec_nanos();
    let mut name = name.replace(['/', '\0'], "_");
    while name.len() > LONGEST_NAME {
        name.pop();
    }
    format!("{}.{unique:08x}.{name}", kind.word())
}

/// What [`enrol`] was told, from the name of its socket.
pub fn read_socket_name(file: &str) -> Option<(Kind, &str)> {
    let (word, rest) = file.split_once('.')?;
    let kinds = [
        Kind::Vm,
        Kind::Container,
        Kind::Program,
        Kind::Signer,
        Kind::Job,
    ];
    let kind = kinds.into_iter().find(|kind| kind.word() == word)?;
    Some((kind, rest.split_once('.')?.1))
}

fn own_folder(parent: &Path, start: &str) -> io::Result<PathBuf> {
    let (user, mut private) = (geteuid().as_raw(), DirBuilder::new());
    let folder = parent.join(format!("{start}{user}"));
    let is_new = private.mode(0o700).create(parent).is_ok();
    let made = private.create(&folder);
    if is_new {
        // Only now, so that nobody else takes root's name.
        fs::set_permissions(parent, PermissionsExt::from_mode(0o1777))?;
    }
    let about = fs::symlink_metadata(&folder).map_err(|error| made.err().unwrap_or(error))?;
    match about.is_dir() && about.uid() == user && about.mode() & 0o022 == 0 {
        true => Ok(folder),
        false => Err(io::Error::other(format!(
            "{folder:?} is not this user's alone"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_fits_in_a_socket_and_is_read_back() {
        let long = "é".repeat(100);
        for (name, shown) in [
            ("a.b c", "a.b c"),
            ("../x", ".._x"),
            ("", ""),
            (&long, &long[..36]),
        ] {
            let file = socket_name(Kind::Container, name);
            assert_eq!(read_socket_name(&file), Some((Kind::Container, shown)));
            let (parent, start) = FOLDERS[1];
            let path = format!("/proc/4194304/root{parent}/{start}{}/{file}", u32::MAX);
            assert!(std::os::unix::net::SocketAddr::from_pathname(path).is_ok());
        }
        assert_eq!(read_socket_name("web.sock"), None);
    }

    #[test]
    fn a_folder_that_others_could_change_is_not_used() {
        let parent = tempfile::tempdir().unwrap();
        let folder = own_folder(parent.path(), "a").unwrap();
        std::os::unix::fs::symlink(
            &folder,
            parent.path().join(format!("b{}", geteuid().as_raw())),
        )
        .unwrap();
        assert!(own_folder(parent.path(), "b").is_err());
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(own_folder(parent.path(), "a").is_err());
    }
}
