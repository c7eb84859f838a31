//! The socket file: made private, taken over from the dead, and removed at the end.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, fchmod};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Why the socket cannot be made.
#[derive(Debug, thiserror::Error)]
#[error("API socket {}: {problem}", path.display())]
pub struct SocketError {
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
}

/// A listening socket of mode 0600. Dropping it removes its file.
pub struct Socket {
    pub(crate) listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    /// Listens at `path`, replacing the socket file of a process that has ended.
    pub fn bind(path: &Path) -> Result<Self, SocketError> {
        Self::try_bind(path).map_err(|problem| SocketError {
            path: path.into(),
            problem,
        })
    }

    fn try_bind(path: &Path) -> Result<Self, Problem> {
        if path.as_os_str().len() > 107 {
            return Err(Problem::TooLong);
        }
        let address = SocketAddrUnix::new(path).map_err(io::Error::from)?;
        match fs::symlink_metadata(path) {
            Ok(old) if !old.file_type().is_socket() => return Err(Problem::NotASocket),
            Ok(_) => match net::connect(new_socket()?, &address) {
                Err(Errno::CONNREFUSED) => fs::remove_file(path)?,
                Ok(()) | Err(Errno::AGAIN) => return Err(Problem::Live),
                Err(other) => return Err(io::Error::from(other).into()),
            },
            Err(_) => {}
        }
        let socket = new_socket()?;
        // The file takes its mode from the socket, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)
            .and_then(|()| net::bind(&socket, &address))
            .and_then(|()| net::listen(&socket, 128))
            .map_err(io::Error::from)?;
        Ok(Self {
            listener: socket.into(),
            inode: fs::metadata(path)?.ino(),
            path: std::path::absolute(path)?,
        })
    }

    /// Removes the file, unless another has taken its place.
    pub fn unlink(&self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            // One that stays is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.unlink();
    }
}

fn new_socket() -> io::Result<std::os::fd::OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        flags,
        None,
    )?)
}
