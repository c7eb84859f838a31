//! Answers FUSE requests, and keeps what a mount of the guest's has open.

use std::collections::HashMap;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use fuse_backend_rs::abi::fuse_abi::{
    Attr, EntryOut, InHeader, InitOut, Opcode, OutHeader, ROOT_ID, ReadIn, SetattrValid, WriteIn,
};
use fuse_backend_rs::api::filesystem::{Context, FileSystem};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::api::{VFS_MAX_INO, Vfs};
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use rustix::fs::OFlags;
use rustix::io::{Errno, dup};
use rustix::process::{Resource, getegid, geteuid, getrlimit};

use super::backend::{Root, Share};
use super::guard;
use super::message::{Effect, Fields, IN_HEADER, MOST_DATA, OUT_HEADER, SYNC_ALL, operation};

/// Descriptors that the guest cannot take, so that a lock can still be asked for.
const RESERVED_DESCRIPTORS: u64 = 256;
/// Past so many descriptors, the guest is told to forget each further file once it is done with it.
const REMEMBERED: u64 = 100_000;

pub(super) struct Session {
    pub(super) share: Share,
    server: Server<Arc<Vfs>>,
    /// The flags of each open file, by its export and its handle.
    open_files: HashMap<(usize, u64), u32>,
    most_descriptors: u64,
    /// The group of a new file, if this process may give files away.
    group_as_root: Option<u32>,
}

/// A request that has passed the guard.
struct Admitted {
    operation: Opcode,
    /// The index of its export, unless it is about the folder that has them all.
    export: Option<usize>,
    /// The user and the group of the guest's process.
    caller: (u32, u32),
    is_crowded: bool,
}

impl Session {
    pub(super) fn new(share: &Share) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            server: Server::new(Arc::clone(&share.files)),
            share: share.clone(),
            open_files: HashMap::new(),
            most_descriptors: limit.saturating_sub(RESERVED_DESCRIPTORS),
            group_as_root: geteuid().is_root().then(|| getegid().as_raw()),
        }
    }

    /// Closes all that the guest has open.
    pub(super) fn end(&mut self) {
        self.share.files.destroy();
        self.open_files.clear();
    }

    /// Serves a `request`, which has at least a header. `reply` has zeros, and room for a header.
    /// Returns the length of the reply.
    pub(super) fn answer(&mut self, request: &mut [u8], reply: &mut [u8]) -> usize {
        let served = self.serve(request, reply);
        let len = served.unwrap_or(OUT_HEADER);
        let error = served.err().map(|error| -error.raw_os_error());
        let unique = &request[offset_of!(InHeader, unique)..][..8];
        let header = [
            &u32::try_from(len).unwrap_or(0).to_le_bytes(),
            &error.unwrap_or(0).to_le_bytes(),
            unique,
        ];
        reply[..OUT_HEADER].copy_from_slice(&header.concat());
        len
    }

    fn serve(&mut self, request: &mut [u8], reply: &mut [u8]) -> Result<usize, Errno> {
        let number = request.u32_at(offset_of!(InHeader, opcode))?;
        if number == SYNC_ALL {
            let mut writable = self.share.roots.iter().filter(|it| !it.export.read_only);
            return writable
                .try_for_each(|it| rustix::fs::syncfs(&it.folder))
                .map(|()| OUT_HEADER);
        }
        let admitted = self.admit(operation(number).ok_or(Errno::NOSYS)?, request)?;
        let len = match (self.pass_on(request, reply), admitted.operation) {
            // The host's file system has no ACLs. The guest would deny all but the file's owner.
            (Err(Errno::OPNOTSUPP), Opcode::Getxattr) => Err(Errno::NODATA),
            (outcome, _) => outcome,
        }?;
        self.finish(
            &admitted,
            &request[IN_HEADER..],
            &mut reply[OUT_HEADER..len],
        )?;
        Ok(len)
    }

    /// The export of a node, and whether the node is its top. The crate has that in the first byte.
    fn export_of(&self, node: u64) -> Option<(usize, &Root, bool)> {
        let index = match usize::from(node.to_be_bytes()[0]).checked_sub(1) {
            Some(index) => index,
            None => self
                .share
                .roots
                .iter()
                .position(|it| it.export.name.is_none())?,
        };
        Some((
            index,
            self.share.roots.get(index)?,
            node & VFS_MAX_INO == ROOT_ID,
        ))
    }

    fn admit(&mut self, kind: (Opcode, Effect), request: &mut [u8]) -> Result<Admitted, Errno> {
        let (operation, len) = (kind.0, request.len());
        let (header, body) = request.split_at_mut(IN_HEADER);
        if header.u32_at(offset_of!(InHeader, len))? as usize != len {
            return Err(Errno::INVAL);
        }
        // The guest has checked the permissions. For any other user the crate would change the
        // thread's, which only root can, and which lets the process dump core.
        let (uid, gid) = (offset_of!(InHeader, uid), offset_of!(InHeader, gid));
        let caller = (header.u32_at(uid)?, header.u32_at(gid)?);
        header.put_u32(uid, 0).and(header.put_u32(gid, 0))?;
        let mut admitted = Admitted {
            operation,
            export: None,
            caller,
            is_crowded: false,
        };
        match operation {
            Opcode::Init | Opcode::Destroy => return Ok(admitted).inspect(|_| self.end()),
            Opcode::BatchForget => return Ok(admitted),
            _ => {}
        }

        let node = header.u64_at(offset_of!(InHeader, nodeid))?;
        let Some((index, root, is_top)) = self.export_of(node) else {
            return match operation {
                Opcode::Forget | Opcode::Getattr | Opcode::Lookup | Opcode::Statfs => Ok(admitted),
                // ENOSYS would end these requests for all exports.
                Opcode::Getxattr => Err(Errno::NODATA),
                _ => Err(Errno::ACCESS),
            };
        };
        admitted.export = Some(index);
        guard::check(kind, body, root)?;
        if is_top && root.only_file.is_some() {
            guard::check_folder_of_file(operation, body, root)?;
        }
        if let Some(other) = guard::other_node(operation, body)?
            && (root.only_file.is_some() || self.export_of(other).is_none_or(|it| it.0 != index))
        {
            return Err(Errno::XDEV);
        }
        if matches!(operation, Opcode::Open | Opcode::Create) {
            self.refuse_views_of_the_kernel(node, root)?;
        }
        if makes_a_node(operation) || matches!(operation, Opcode::Open | Opcode::Opendir) {
            admitted.is_crowded = self.check_descriptors(root)?;
        }
        if matches!(operation, Opcode::Read | Opcode::Write) {
            self.keep_flags(operation, index, body)?;
        }
        Ok(admitted)
    }

    /// `/proc` may be mounted inside an export, and has this process's memory. Such a file system
    /// has no blocks.
    fn refuse_views_of_the_kernel(&self, node: u64, root: &Root) -> Result<(), Errno> {
        let (files, anyone) = (&self.share.files, Context::default());
        let is_made_up = files.statfs(&anyone, node.into()).map_err(errno)?.f_blocks == 0
            && files
                .getattr(&anyone, node.into(), None)
                .map_err(errno)?
                .0
                .st_dev
                != root.device;
        if is_made_up {
            Err(Errno::ACCESS)
        } else {
            Ok(())
        }
    }

    /// A request takes two at most, and gets the lowest that are free. Returns whether many are in use.
    fn check_descriptors(&self, root: &Root) -> Result<bool, Errno> {
        let (_first, second) = (dup(&root.folder)?, dup(&root.folder)?);
        match u64::from(second.as_raw_fd().unsigned_abs()) {
            in_use if in_use >= self.most_descriptors => Err(Errno::NFILE),
            in_use => Ok(in_use >= REMEMBERED.min(self.most_descriptors / 2)),
        }
    }

    /// Gives a read or a write the flags that its file was opened with. The crate would try to set
    /// any others, and close the file twice if that failed.
    fn keep_flags(&self, operation: Opcode, export: usize, body: &mut [u8]) -> Result<(), Errno> {
        const AT: usize = offset_of!(ReadIn, flags);
        const { assert!(offset_of!(WriteIn, flags) == AT) };
        let opened_with = *self
            .open_files
            .get(&(export, body.u64_at(0)?))
            .ok_or(Errno::BADF)?;
        let appends = |flags| OFlags::from_bits_retain(flags).contains(OFlags::APPEND);
        // It would land at the end, and not where it is meant to.
        if matches!(operation, Opcode::Write) && appends(opened_with) && !appends(body.u32_at(AT)?)
        {
            return Err(Errno::PERM);
        }
        body.put_u32(AT, opened_with)
    }

    /// Returns the length of a reply that is no error.
    fn pass_on(&self, request: &mut [u8], reply: &mut [u8]) -> Result<usize, Errno> {
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request));
        // A writer that has been split gathers the reply in its buffer. It has no descriptor to send
        // that to afterwards, so the buffer tells the outcome and the result does not.
        let writer = FuseDevWriter::new(-1, reply).and_then(|mut whole| whole.split_at(0));
        if let (Ok(reader), Ok(writer)) = (reader, writer) {
            let _ = self
                .server
                .handle_message(reader, writer.into(), None, None);
        }
        let len = reply.u32_at(offset_of!(OutHeader, len))? as usize;
        match reply.u32_at(offset_of!(OutHeader, error))?.cast_signed() {
            0 if (OUT_HEADER..=reply.len()).contains(&len) => Ok(len),
            error @ -4095..0 => Err(Errno::from_raw_os_error(-error)),
            _ => Err(Errno::INVAL),
        }
    }

    /// Takes note of a request that has succeeded, and amends the `reply` that follows the header.
    fn finish(&mut self, admitted: &Admitted, body: &[u8], reply: &mut [u8]) -> Result<(), Errno> {
        let operation = admitted.operation;
        match (operation, admitted.export) {
            (Opcode::Init, _) => {
                reply.put_u32(offset_of!(InitOut, max_write), MOST_DATA)?;
                let pages = u16::try_from(MOST_DATA / 4096).expect("they are few");
                reply.put(offset_of!(InitOut, max_pages), &pages.to_le_bytes())?;
            }
            (Opcode::Open | Opcode::Create, Some(export)) => {
                let at = if makes_a_node(operation) {
                    size_of::<EntryOut>()
                } else {
                    0
                };
                self.open_files
                    .insert((export, reply.u64_at(at)?), body.u32_at(0)?);
            }
            (Opcode::Release | Opcode::Releasedir, Some(export)) => {
                self.open_files.remove(&(export, body.u64_at(0)?));
            }
            _ => {}
        }
        if makes_a_node(operation) && admitted.is_crowded {
            reply.put(offset_of!(EntryOut, entry_valid), &[0; 8])?;
        }
        match operation {
            Opcode::Create | Opcode::Mkdir | Opcode::Mknod | Opcode::Symlink => {
                self.give_away(reply, admitted.caller)
            }
            _ => Ok(()),
        }
    }

    /// Makes the caller the owner of a new file, where the host lets this process do so.
    fn give_away(&self, entry: &mut [u8], caller: (u32, u32)) -> Result<(), Errno> {
        let Some(own_group) = self.group_as_root.filter(|&group| caller != (0, group)) else {
            return Ok(());
        };
        let (files, anyone) = (&self.share.files, Context::default());
        let node = entry.u64_at(offset_of!(EntryOut, nodeid))?.into();
        let (mut wanted, _) = files.getattr(&anyone, node, None).map_err(errno)?;
        wanted.st_uid = caller.0;
        // Any other group comes from a folder with the setgid bit.
        if wanted.st_gid == own_group {
            wanted.st_gid = caller.1;
        }
        let both = SetattrValid::UID | SetattrValid::GID;
        if let Ok((now, _)) = files.setattr(&anyone, node, wanted, None, both) {
            let at = offset_of!(EntryOut, attr);
            entry.put_u32(at + offset_of!(Attr, uid), now.st_uid)?;
            entry.put_u32(at + offset_of!(Attr, gid), now.st_gid)?;
        }
        Ok(())
    }
}

fn makes_a_node(operation: Opcode) -> bool {
    use Opcode::{Create, Link, Lookup, Mkdir, Mknod, Symlink};
    matches!(operation, Create | Link | Lookup | Mkdir | Mknod | Symlink)
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
