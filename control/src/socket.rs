//! The socket file: made private, taken over from the dead, and removed at the end.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, fchmod};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tempfile::TempDir;

/// The name by which a link that we made is known again.
const LINKED_NAME: &str = "cryptvmm-api.sock";

/// Why the socket cannot be made.
#[derive(Debug, thiserror::Error)]
#[error("{purpose} socket {}: {problem}", path.display())]
pub struct SocketError {
    purpose: &'static str,
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("a running process is listening there. End it, or choose another path.")]
    Live,
    #[error("something that is not a socket has that name. Choose another path.")]
    NotASocket,
    #[error("the path is over the 107 bytes that a socket allows. Choose a shorter one.")]
    TooLong,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Socket(#[from] Errno),
}

/// A listening socket of mode 0600. Dropping it removes its file.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
    /// Where the socket really is, if `path` is only a link to it.
    elsewhere: Option<TempDir>,
}

impl Socket {
    /// Listens at `path`, replacing the socket file of a process that has ended. On a file system
    /// that cannot hold sockets, such as the lab's shared folder, `path` becomes a link to one.
    pub fn bind(path: &Path) -> Result<Self, SocketError> {
        Self::bind_for("API", path)
    }

    /// The same, for a socket that errors call by its `purpose`.
    pub fn bind_for(purpose: &'static str, path: &Path) -> Result<Self, SocketError> {
        Self::try_bind(path).map_err(|problem| SocketError {
            purpose,
            path: path.into(),
            problem,
        })
    }

    /// Another descriptor of it, which does not block.
    pub fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }

    fn try_bind(path: &Path) -> Result<Self, Problem> {
        if path.as_os_str().len() > 107 {
            return Err(Problem::TooLong);
        }
        remove_if_dead(path)?;
        let (listener, elsewhere) = match listen(path) {
            Err(Errno::NXIO | Errno::OPNOTSUPP) => {
                let folder = TempDir::new()?;
                let target = folder.path().join(LINKED_NAME);
                let listener = listen(&target)?;
                std::os::unix::fs::symlink(target, path)?;
                (listener, Some(folder))
            }
            result => (result?, None),
        };
        Ok(Self {
            listener,
            inode: fs::symlink_metadata(path)?.ino(),
            path: std::path::absolute(path)?,
            elsewhere,
        })
    }

    /// Removes the file, unless another has taken its place.
    pub fn unlink(&self) {
        // One that stays is replaced at the next start.
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
        drop(self.elsewhere.as_ref().map(fs::remove_dir_all));
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.unlink();
    }
}

fn remove_if_dead(path: &Path) -> Result<(), Problem> {
    let Ok(old) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    let is_our_link = fs::read_link(path).is_ok_and(|target| target.ends_with(LINKED_NAME));
    if !old.file_type().is_socket() && !is_our_link {
        return Err(Problem::NotASocket);
    }
    match net::connect(new_socket()?, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(fs::remove_file(path)?),
        Ok(()) | Err(Errno::AGAIN) => Err(Problem::Live),
        Err(other) => Err(other.into()),
    }
}

fn listen(path: &Path) -> Result<UnixListener, Errno> {
    let socket = new_socket()?;
    // The file takes its mode from the socket, so it is never open to others.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, 128)?;
    Ok(socket.into())
}

fn new_socket() -> Result<std::os::fd::OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}
