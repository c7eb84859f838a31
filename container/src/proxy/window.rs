//! A FUSE file system with what `podman top` reads: the container's list of processes, and of users.
//!
//! podman enters the proxy's mount namespace for that. All else there fails with ESRCH, so that
//! `podman cp` takes nothing for the container's whole content. The host's kernel caches none of it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, OpenOptions, stat64};
use fuse_backend_rs::api::filesystem::{Context, DirEntry, Entry, FileSystem, ZeroCopyWriter};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::agent::Agent;

/// `#` stands for a number. An inode tells which of these it is, and that number.
const PATHS: [&str; 17] = [
    "/",
    "/etc",
    "/etc/passwd",
    "/etc/group",
    "/dev",
    "/dev/pts",
    "/dev/pts/#",
    "/proc",
    "/proc/stat",
    "/proc/#",
    "/proc/#/stat",
    "/proc/#/status",
    "/proc/#/cmdline",
    "/proc/#/attr",
    "/proc/#/attr/current",
    "/proc/#/ns",
    "/proc/#/ns/pid",
];
const LISTED: [&str; 3] = ["/dev", "/dev/pts", "/proc"];
const KINDS: [u32; 4] = [libc::S_IFDIR, libc::S_IFREG, libc::S_IFLNK, libc::S_IFCHR];
const FRESH_FOR: Duration = Duration::from_secs(1);
/// The kernel asks for 128 KiB at most.
const BUFFER: usize = 132 << 10;

fn path_of(inode: u64) -> String {
    let (number, index) = (
        (inode - 1) / PATHS.len() as u64,
        (inode - 1) % PATHS.len() as u64,
    );
    let pattern = PATHS[usize::try_from(index).unwrap_or_default()];
    pattern.replace('#', &number.to_string())
}

fn inode_of(folder: &str, name: &[u8]) -> Option<u64> {
    let path = format!(
        "{}/{}",
        folder.trim_end_matches('/'),
        str::from_utf8(name).ok()?
    );
    let number: u32 = path.split('/').find_map(|it| it.parse().ok()).unwrap_or(0);
    let first = 1 + u64::from(number) * PATHS.len() as u64;
    (first..first + PATHS.len() as u64).find(|&inode| path_of(inode) == path)
}

struct Window {
    agent: Agent,
    /// What each open file had when it was opened.
    open: Mutex<HashMap<u64, Vec<u8>>>,
    opened: AtomicU64,
}

/// Until the file system on `device` is gone.
pub(super) fn serve(mut device: &File, agent: Agent) {
    let (open, opened) = Default::default();
    let server = Server::new(Window {
        agent,
        open,
        opened,
    });
    let (mut request, mut reply) = (vec![0; BUFFER], vec![0; BUFFER]);
    loop {
        let len = match device.read(&mut request) {
            Ok(len) => len,
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {
                continue;
            }
            Err(_) => return,
        };
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(&mut request[..len]));
        if let (Ok(reader), Ok(writer)) =
            (reader, FuseDevWriter::new(device.as_raw_fd(), &mut reply))
        {
            let _ = server.handle_message(reader, writer.into(), None, None);
        }
    }
}

impl Window {
    fn about(&self, ino: u64) -> io::Result<stat64> {
        let (mode, rdev, size) = match path_of(ino) {
            root if root == "/" => (libc::S_IFDIR | 0o555, 0, 0),
            path => self
                .agent
                .look(path)
                .map(|it| (it.mode, it.rdev, it.content.len() as u64))?,
        };
        KINDS
            .contains(&(mode & libc::S_IFMT))
            .then_some(())
            .ok_or(Errno::SRCH)?;
        Ok(Attr {
            ino,
            mode,
            rdev,
            size,
            nlink: 1,
            ..Attr::default()
        }
        .into())
    }

    fn load(&self, inode: u64) -> io::Result<Option<u64>> {
        let (seen, handle) = (
            self.agent.look(path_of(inode))?,
            self.opened.fetch_add(1, Relaxed),
        );
        self.open.lock().insert(handle, seen.content);
        Ok(Some(handle))
    }
}

impl FileSystem for Window {
    type Inode = u64;
    type Handle = u64;

    fn lookup(&self, _: &Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        let inode = inode_of(&path_of(parent), name.to_bytes()).ok_or(Errno::SRCH)?;
        Ok(Entry {
            inode,
            attr: self.about(inode)?,
            attr_timeout: FRESH_FOR,
            entry_timeout: FRESH_FOR,
            ..Entry::default()
        })
    }

    fn getattr(&self, _: &Context, inode: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        Ok((self.about(inode)?, FRESH_FOR))
    }

    fn readlink(&self, _: &Context, inode: u64) -> io::Result<Vec<u8>> {
        Ok(self.agent.look(path_of(inode))?.content)
    }

    fn open(
        &self,
        _: &Context,
        inode: u64,
        _: u32,
        _: u32,
    ) -> io::Result<(Option<u64>, OpenOptions, Option<u32>)> {
        Ok((self.load(inode)?, OpenOptions::DIRECT_IO, None))
    }

    fn opendir(&self, _: &Context, inode: u64, _: u32) -> io::Result<(Option<u64>, OpenOptions)> {
        LISTED
            .contains(&&*path_of(inode))
            .then_some(())
            .ok_or(Errno::SRCH)?;
        Ok((self.load(inode)?, OpenOptions::empty()))
    }

    fn read(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        to: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        let (open, offset) = (
            self.open.lock(),
            usize::try_from(offset).unwrap_or(usize::MAX),
        );
        let rest = open
            .get(&handle)
            .and_then(|it| it.get(offset..))
            .unwrap_or_default();
        to.write(&rest[..rest.len().min(size as usize)])
    }

    fn readdir(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        _: u32,
        after: u64,
        add: &mut dyn FnMut(DirEntry<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        let (open, folder) = (self.open.lock(), path_of(inode));
        let names = open
            .get(&handle)
            .ok_or(Errno::BADF)?
            .split(|&byte| byte == 0);
        for (offset, name) in (1..).zip(names).filter(|&(offset, _)| offset > after) {
            let entry = inode_of(&folder, name).map(|ino| DirEntry {
                ino,
                offset,
                type_: 0,
                name,
            });
            if entry.map(&mut *add).transpose()? == Some(0) {
                break;
            }
        }
        Ok(())
    }

    fn release(
        &self,
        context: &Context,
        inode: u64,
        flags: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        self.releasedir(context, inode, flags, handle)
    }

    fn releasedir(&self, _: &Context, _: u64, _: u32, handle: u64) -> io::Result<()> {
        self.open.lock().remove(&handle);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_paths_have_an_inode() {
        let back = |folder, name: &str| inode_of(folder, name.as_bytes()).map(path_of);
        assert_eq!(path_of(1), "/");
        assert_eq!(back("/", "etc").unwrap(), "/etc");
        assert_eq!(
            back("/proc/4194304/attr", "current").unwrap(),
            "/proc/4194304/attr/current"
        );
        for (folder, name) in [
            ("/proc/7", "environ"),
            ("/proc", "07"),
            ("/proc", "#"),
            ("/etc", "shadow"),
            ("/dev", ""),
        ] {
            assert_eq!(back(folder, name), None);
        }
    }
}
