//! Refuses the requests that would reach past an export, and trims the rest to what is safe to pass on.

use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;

use fuse_backend_rs::abi::fuse_abi::{
    CreateIn, GetxattrIn, LinkIn, MkdirIn, MknodIn, Opcode, OpenIn, Rename2In, RenameIn, SetxattrIn,
};
use rustix::fs::{FileType, OFlags, RenameFlags};
use rustix::io::Errno;

use super::backend::Root;
use super::message::{Effect, Fields, MOST_DATA};

/// With `O_PATH`, for one, the creation of a file would follow a link out of the folder.
const OPEN_FLAGS: OFlags = OFlags::ACCMODE
    .union(OFlags::APPEND)
    .union(OFlags::EXCL)
    .union(OFlags::SYNC)
    .union(OFlags::TRUNC);
/// Others mean something to the host's kernel, such as a file's capabilities.
const ATTRIBUTES: [&[u8]; 2] = [b"user.", b"system.posix_acl_"];

/// `body` follows the header of a request about a node of `root`.
pub(super) fn check(
    (operation, effect): (Opcode, Effect),
    body: &mut [u8],
    root: &Root,
) -> Result<(), Errno> {
    if effect == Effect::OnFiles && root.export.read_only {
        return Err(Errno::ROFS);
    }
    let leads_elsewhere = |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.contains(&b'/');
    if names(operation, body).any(leads_elsewhere) {
        return Err(Errno::INVAL);
    }
    match operation {
        Opcode::Open | Opcode::Opendir | Opcode::Create => {
            const { assert!(offset_of!(OpenIn, flags) == 0 && offset_of!(CreateIn, flags) == 0) };
            let flags = OFlags::from_bits_retain(body.u32_at(0)?) & OPEN_FLAGS;
            if root.export.read_only && flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
                return Err(Errno::ROFS);
            }
            body.put_u32(0, flags.bits())
        }
        Opcode::Mknod => match FileType::from_raw_mode(body.u32_at(offset_of!(MknodIn, mode))?) {
            FileType::RegularFile | FileType::Fifo | FileType::Socket => Ok(()),
            _ => Err(Errno::PERM),
        },
        Opcode::Rename2 => {
            let flags = RenameFlags::from_bits_retain(body.u32_at(offset_of!(Rename2In, flags))?);
            let makes_a_device = flags.contains(RenameFlags::WHITEOUT);
            if makes_a_device {
                Err(Errno::INVAL)
            } else {
                Ok(())
            }
        }
        Opcode::Setxattr => {
            check_attribute(body.get(size_of::<SetxattrIn>()..).unwrap_or_default())
        }
        Opcode::Removexattr => check_attribute(body),
        Opcode::Getxattr | Opcode::Listxattr => {
            // The crate allocates as much as it is asked for.
            let at = offset_of!(GetxattrIn, size);
            body.put_u32(at, body.u32_at(at)?.min(MOST_DATA))
        }
        _ => Ok(()),
    }
}

/// For a request about the folder of a single file, which must show nothing else.
pub(super) fn check_folder_of_file(
    operation: Opcode,
    body: &[u8],
    root: &Root,
) -> Result<(), Errno> {
    let is_the_file = |name: &[u8]| {
        root.only_file
            .as_ref()
            .is_some_and(|it| it.as_bytes() == name)
    };
    match operation {
        Opcode::Lookup if names(operation, body).any(is_the_file) => Ok(()),
        Opcode::Lookup => Err(Errno::NOENT),
        Opcode::Getxattr => Err(Errno::NODATA),
        Opcode::Forget | Opcode::Getattr | Opcode::Statfs => Ok(()),
        _ => Err(Errno::ACCESS),
    }
}

/// The second node that a request names: the folder that a file moves to, or the file to link.
pub(super) fn other_node(operation: Opcode, body: &[u8]) -> Result<Option<u64>, Errno> {
    let at = match operation {
        Opcode::Rename => offset_of!(RenameIn, newdir),
        Opcode::Rename2 => offset_of!(Rename2In, newdir),
        Opcode::Link => offset_of!(LinkIn, oldnodeid),
        _ => return Ok(None),
    };
    body.u64_at(at).map(Some)
}

/// The names of files in a request. A link's target is none, since the host never follows it.
fn names(operation: Opcode, body: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (start, count) = match operation {
        Opcode::Lookup | Opcode::Rmdir | Opcode::Symlink | Opcode::Unlink => (0, 1),
        Opcode::Create => (size_of::<CreateIn>(), 1),
        Opcode::Link => (size_of::<LinkIn>(), 1),
        Opcode::Mkdir => (size_of::<MkdirIn>(), 1),
        Opcode::Mknod => (size_of::<MknodIn>(), 1),
        Opcode::Rename => (size_of::<RenameIn>(), 2),
        Opcode::Rename2 => (size_of::<Rename2In>(), 2),
        _ => (0, 0),
    };
    body.get(start..)
        .unwrap_or_default()
        .split(|&byte| byte == 0)
        .take(count)
}

fn check_attribute(name: &[u8]) -> Result<(), Errno> {
    match ATTRIBUTES.iter().any(|start| name.starts_with(start)) {
        true => Ok(()),
        false => Err(Errno::OPNOTSUPP),
    }
}
