//! Serves a folder to the Intel lab by 9P2000.L. The `p9` crate does the work. This adds a read-only
//! mode, and the links and sockets that it does not make.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, SFlag, mknod};

const ERROR: u8 = 7;
const OPEN: u8 = 12;
const SYMLINK: u8 = 16;
const MKNOD: u8 = 18;
const GETATTR: u8 = 24;
const ATTACH: u8 = 104;
const WALK: u8 = 110;
/// statfs, readlink, getattr, xattrwalk, readdir, fsync, lock, getlock, version, flush, read, clunk.
const HARMLESS: [u8; 12] = [8, 22, 24, 30, 40, 50, 52, 54, 100, 108, 116, 120];
/// `O_WRONLY`, `O_RDWR`, `O_CREAT` and `O_TRUNC`.
const WRITING: u32 = 0o1103;
const LONGEST_MESSAGE: usize = 1 << 20;

pub(super) struct Share {
    server: p9::Server,
    root: PathBuf,
    is_writable: bool,
    /// What each of the client's file IDs names.
    paths: HashMap<u32, PathBuf>,
    /// A number for each file system, from 0 for the root's.
    devices: HashMap<u64, usize>,
}

impl Share {
    pub(super) fn writable(root: &Path) -> io::Result<Self> {
        // The server keeps a descriptor for each file that the lab has cached.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        Ok(Self {
            server: p9::Server::new(root, Default::default(), Default::default())?,
            root: root.into(),
            is_writable: true,
            paths: HashMap::new(),
            devices: [(root.metadata()?.dev(), 0)].into(),
        })
    }

    pub(super) fn read_only(root: &Path) -> io::Result<Self> {
        let mut share = Self::writable(root)?;
        share.is_writable = false;
        Ok(share)
    }

    pub(super) fn serve(mut self, mut client: &UnixStream) -> io::Result<()> {
        loop {
            let mut len = [0; 4];
            client.read_exact(&mut len)?;
            let mut request = len.to_vec();
            request.resize(
                (u32::from_le_bytes(len) as usize).clamp(7, LONGEST_MESSAGE),
                0,
            );
            client.read_exact(&mut request[4..])?;
            client.write_all(&self.answer(&request)?)?;
        }
    }

    fn answer(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let (kind, tag) = (request[4], &request[5..7]);
        let (kind, body) = match self.intercept(kind, Fields(&request[7..])) {
            Ok(None) => {
                let mut reply = Vec::new();
                self.server.handle_message(&mut { request }, &mut reply)?;
                self.tell_file_systems_apart(Fields(&request[7..]), &mut reply)?;
                return Ok(reply);
            }
            Ok(Some(body)) => (kind + 1, body),
            Err(error) => {
                let number = error.raw_os_error().unwrap_or(Errno::EIO as i32);
                (ERROR, number.to_le_bytes().to_vec())
            }
        };
        Ok([&(7 + body.len()).to_le_bytes()[..4], &[kind], tag, &body].concat())
    }

    /// The server names a file by its inode's number alone, and the lab would take `/proc` and `/sys`
    /// for one folder. So the top 16 bits get a number for the file system.
    fn tell_file_systems_apart(
        &mut self,
        mut request: Fields<'_>,
        reply: &mut [u8],
    ) -> io::Result<()> {
        let (id, end) = match reply[4] - 1 {
            GETATTR => (request.number()?, 28),
            WALK if reply.len() > 9 => (
                request.number().and_then(|_| request.number())?,
                reply.len(),
            ),
            _ => return Ok(()),
        };
        let found = self
            .paths
            .get(&id)
            .and_then(|path| path.symlink_metadata().ok());
        if let Some(device) = found.map(|found| found.dev()) {
            let next = self.devices.len();
            let number = self.devices.entry(device).or_insert(next).to_le_bytes();
            (reply[end - 2..end].iter_mut().zip(number)).for_each(|(byte, mask)| *byte ^= mask);
        }
        Ok(())
    }

    /// The body of the reply, unless the request is for the server.
    fn intercept(&mut self, kind: u8, mut fields: Fields<'_>) -> io::Result<Option<Vec<u8>>> {
        if HARMLESS.contains(&kind) {
            return Ok(None);
        }
        let id = fields.number()?;
        let path = self.paths.get(&id).cloned().ok_or(Errno::EBADF);
        match kind {
            ATTACH => drop(self.paths.insert(id, self.root.clone())),
            WALK => {
                let (new, mut path) = (fields.number()?, path?);
                for _ in 0..u16::from_le_bytes(fields.bytes()?) {
                    path.push(fields.name()?);
                }
                self.paths.insert(new, path);
            }
            OPEN if fields.number()? & WRITING == 0 => {}
            _ if !self.is_writable => return Err(Errno::EROFS.into()),
            SYMLINK => {
                let path = path?.join(fields.name()?);
                symlink(fields.text()?, &path)?;
                return identity(&path).map(Some);
            }
            MKNOD => {
                let (path, mode) = (path?.join(fields.name()?), fields.number()?);
                let kind = SFlag::from_bits_truncate(mode) & SFlag::S_IFMT;
                if kind != SFlag::S_IFSOCK && kind != SFlag::S_IFIFO {
                    return Err(Errno::EPERM.into());
                }
                mknod(&path, kind, Mode::from_bits_truncate(mode), 0)?;
                return identity(&path).map(Some);
            }
            _ => {}
        }
        Ok(None)
    }
}

/// The protocol's "qid", as the server makes it.
fn identity(path: &Path) -> io::Result<Vec<u8>> {
    let found = path.symlink_metadata()?;
    let (kind, version) = (2 * u8::from(found.is_symlink()), found.mtime());
    Ok([
        &[kind],
        &version.to_le_bytes()[..4],
        &found.ino().to_le_bytes(),
    ]
    .concat())
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn text(&mut self) -> io::Result<&'a OsStr> {
        let len = u16::from_le_bytes(self.bytes()?);
        let text = self.0.split_off(..len.into()).ok_or(Errno::EINVAL)?;
        Ok(OsStr::from_bytes(text))
    }

    /// One step down.
    fn name(&mut self) -> io::Result<&'a OsStr> {
        let name = self.text()?;
        let is_one = Path::new(name).file_name() == Some(name);
        is_one.then_some(name).ok_or(Errno::EINVAL.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Attaches as ID 1, sends one request, and returns the error if it gets one.
    fn refusal(mut share: Share, kind: u8, fields: &[u8]) -> Option<u8> {
        let mut ask = |kind, fields: &[u8]| {
            let len = (11 + fields.len()).to_le_bytes();
            let request = [&len[..4], &[kind, 0, 0, 1, 0, 0, 0], fields].concat();
            let reply = share.answer(&request).unwrap();
            (reply[4] == ERROR).then(|| reply[7])
        };
        assert_eq!(ask(ATTACH, &[0; 12]), None);
        ask(kind, fields)
    }

    #[test]
    fn only_a_writable_share_changes_and_only_inside_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        for (name, kind, fields) in [
            ("l", SYMLINK, &b"\x01\0l\x01\0t\0\0\0\0"[..]),
            ("s", MKNOD, b"\x01\0s\x80\xC1\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
            ("d", 72, b"\x01\0d\xC0\x01\0\0\0\0\0\0"),
        ] {
            let is_there = || folder.path().join(name).symlink_metadata().is_ok();
            let refused = refusal(Share::read_only(folder.path()).unwrap(), kind, fields);
            assert_eq!((refused, is_there()), (Some(Errno::EROFS as u8), false));
            let refused = refusal(Share::writable(folder.path()).unwrap(), kind, fields);
            assert_eq!((refused, is_there()), (None, true));
        }
        let share = Share::writable(folder.path()).unwrap();
        let upwards = refusal(share, WALK, b"\x02\0\0\0\x01\0\x02\0..");
        assert_eq!(upwards, Some(Errno::EINVAL as u8));
    }
}
