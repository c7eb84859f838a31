//! The kinds of FUSE request that are served, and the fields of a message.

use fuse_backend_rs::abi::fuse_abi::{InHeader, Opcode, OutHeader};
use rustix::io::Errno;

pub(super) const IN_HEADER: usize = size_of::<InHeader>();
pub(super) const OUT_HEADER: usize = size_of::<OutHeader>();
/// The most data in one read or write. With its headers it fits in a buffer.
pub(super) const MOST_DATA: u32 = 64 << 10;
/// `FUSE_SYNCFS`, which the crate does not know.
pub(super) const SYNC_ALL: u32 = 50;

/// What serving a request does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// Nothing, so it can be served again.
    None,
    /// It opens or lets go of something.
    OnSession,
    /// It changes the host's files.
    OnFiles,
}

const SERVED: [(Effect, &[Opcode]); 3] = {
    use Opcode::*;
    [
        (
            Effect::None,
            &[
                Access, Flush, Fsync, Fsyncdir, Getattr, Getxattr, Listxattr, Lseek, Read, Readdir,
                Readlink, Statfs,
            ],
        ),
        (
            Effect::OnSession,
            &[
                BatchForget,
                Destroy,
                Forget,
                Init,
                Lookup,
                Open,
                Opendir,
                Release,
                Releasedir,
            ],
        ),
        (
            Effect::OnFiles,
            &[
                Create,
                Fallocate,
                Link,
                Mkdir,
                Mknod,
                Removexattr,
                Rename,
                Rename2,
                Rmdir,
                Setattr,
                Setxattr,
                Symlink,
                Unlink,
                Write,
            ],
        ),
    ]
};

/// `None` for a request that is not served. The crate's own conversion is unsound for some numbers.
pub(super) fn operation(number: u32) -> Option<(Opcode, Effect)> {
    SERVED.iter().find_map(|(effect, all)| {
        let found = all.iter().find(|&&it| it as u32 == number)?;
        Some((*found, *effect))
    })
}

/// Numbers at their offsets. A message that is too short for one is invalid.
pub(super) trait Fields {
    fn u32_at(&self, at: usize) -> Result<u32, Errno>;
    fn u64_at(&self, at: usize) -> Result<u64, Errno>;
    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), Errno>;

    fn put_u32(&mut self, at: usize, value: u32) -> Result<(), Errno> {
        self.put(at, &value.to_le_bytes())
    }
}

impl Fields for [u8] {
    fn u32_at(&self, at: usize) -> Result<u32, Errno> {
        let bytes = self.get(at..).and_then(Self::first_chunk);
        bytes.map(|it| u32::from_le_bytes(*it)).ok_or(Errno::INVAL)
    }

    fn u64_at(&self, at: usize) -> Result<u64, Errno> {
        Ok(u64::from(self.u32_at(at)?) | u64::from(self.u32_at(at + 4)?) << 32)
    }

    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), Errno> {
        let place = self.get_mut(at..at + bytes.len()).ok_or(Errno::INVAL)?;
        place.copy_from_slice(bytes);
        Ok(())
    }
}
