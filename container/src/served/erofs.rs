//! Lays nodes out as the plainest EROFS: the superblock, all inodes in their extended form, and
//! then each one's content in whole blocks. Linux's `fs/erofs/erofs_fs.h` defines the format.

use std::num::TryFromIntError;

use rustix::fs::{major, minor};

use super::walk::{Content, Node};

const BLOCK_BITS: u8 = 12;
const BLOCK: usize = 1 << BLOCK_BITS;
const MAGIC: u32 = 0xE0F5_E1E2;
const SUPERBLOCK: usize = 1024;
/// An inode's number is its offset in these units.
const INODE_UNIT: usize = 32;
const INODE: usize = 64;
const EXTENDED_AND_PLAIN: u16 = 1;
const ATTRIBUTES_HEADER: usize = 12;
const ENTRY: usize = 12;
/// The kinds of extended attribute: the start of the name, and its code.
const ATTRIBUTES: [(&str, u8); 5] = [
    ("user.", 1),
    ("system.posix_acl_access", 2),
    ("system.posix_acl_default", 3),
    ("trusted.", 4),
    ("security.", 6),
];
/// The starts of those that belong to the host's overlay or its security module.
const OF_THE_HOST: [&str; 3] = ["trusted.overlay.", "security.selinux", "security.SMACK"];

/// A number is too large for its field.
type Fitted<T> = Result<T, TryFromIntError>;

/// All that is in no extent is zeros.
pub(super) struct Layout {
    pub(super) extents: Vec<Extent>,
    pub(super) size: u64,
}

pub(super) struct Extent {
    pub(super) start: u64,
    pub(super) content: Content,
}

impl Extent {
    pub(super) fn end(&self) -> u64 {
        self.start + self.content.len()
    }
}

pub(super) fn lay_out(nodes: Vec<Node>, uuid: [u8; 16]) -> Fitted<Layout> {
    let (mut places, mut end) = (Vec::new(), BLOCK);
    for node in &nodes {
        places.push((end, type_code(node.mode)));
        end = (end + INODE + attributes(node)?.len()).next_multiple_of(INODE);
    }
    let mut metadata = vec![0; end];
    let (mut extents, mut size) = (Vec::new(), end.next_multiple_of(BLOCK) as u64);
    for (index, mut node) in nodes.into_iter().enumerate() {
        if !node.entries.is_empty() {
            node.entries.sort();
            node.content = Some(Content::Bytes(folder(&node.entries, &places)?));
        }
        let inode = inode(&node, index, size)?;
        metadata[places[index].0..][..inode.len()].copy_from_slice(&inode);
        if let Some(content) = node.content {
            let start = size;
            size += content.len().next_multiple_of(BLOCK as u64);
            extents.push(Extent { start, content });
        }
    }
    let superblock = [
        &MAGIC.to_le_bytes()[..],
        &[0; 8],
        &[BLOCK_BITS, 0],
        &u16::try_from(BLOCK / INODE_UNIT)?.to_le_bytes(),
        &(places.len() as u64).to_le_bytes(),
        &[0; 12],
        &u32::try_from(size >> BLOCK_BITS)?.to_le_bytes(),
        &[0; 8],
        &uuid,
    ];
    let superblock = superblock.concat();
    metadata[SUPERBLOCK..][..superblock.len()].copy_from_slice(&superblock);
    let content = Content::Bytes(metadata);
    extents.insert(0, Extent { start: 0, content });
    Ok(Layout { extents, size })
}

fn type_code(mode: u32) -> u8 {
    match mode & libc::S_IFMT {
        libc::S_IFREG => 1,
        libc::S_IFDIR => 2,
        libc::S_IFCHR => 3,
        libc::S_IFBLK => 4,
        libc::S_IFIFO => 5,
        libc::S_IFSOCK => 6,
        _ => 7,
    }
}

/// With its attributes. Any content is at `start`.
fn inode(node: &Node, index: usize, start: u64) -> Fitted<Vec<u8>> {
    let attributes = attributes(node)?;
    // The header counts as one unit, and the rest in fours.
    let units = attributes
        .len()
        .checked_sub(ATTRIBUTES_HEADER)
        .map_or(0, |len| len / 4 + 1);
    let (major, minor) = (major(node.device), minor(node.device));
    let (len, block_or_device) = match &node.content {
        Some(content) => (content.len(), u32::try_from(start >> BLOCK_BITS)?),
        None => (0, (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)),
    };
    let fields = [
        &EXTENDED_AND_PLAIN.to_le_bytes()[..],
        &u16::try_from(units)?.to_le_bytes(),
        &u16::try_from(node.mode)?.to_le_bytes(),
        &[0; 2],
        &len.to_le_bytes(),
        &block_or_device.to_le_bytes(),
        &u32::try_from(index)?.to_le_bytes(),
        &node.uid.to_le_bytes(),
        &node.gid.to_le_bytes(),
        &node.modified.0.to_le_bytes(),
        &u32::try_from(node.modified.1)?.to_le_bytes(),
        &node.links.to_le_bytes(),
        &[0; 16],
        &attributes,
    ];
    Ok(fields.concat())
}

fn attributes(node: &Node) -> Fitted<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes {
        let split =
            |&(start, code): &(&str, u8)| Some((code, name.strip_prefix(start.as_bytes())?));
        let is_hosts = OF_THE_HOST
            .iter()
            .any(|start| name.starts_with(start.as_bytes()));
        if let Some((code, rest)) = ATTRIBUTES.iter().find_map(split).filter(|_| !is_hosts) {
            bytes.resize(bytes.len().max(ATTRIBUTES_HEADER), 0);
            bytes.extend([u8::try_from(rest.len())?, code]);
            bytes.extend(u16::try_from(value.len())?.to_le_bytes());
            bytes.extend([rest, value].concat());
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
    }
    Ok(bytes)
}

/// Each block has a run of entries, and then their names. `places` has each node's offset and type.
fn folder(mut entries: &[(Vec<u8>, usize)], places: &[(usize, u8)]) -> Fitted<Vec<u8>> {
    let mut bytes = Vec::new();
    while !entries.is_empty() {
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fits = |(name, _): &&(Vec<u8>, usize)| {
            used += ENTRY + name.len();
            used <= BLOCK
        };
        let (block, rest) = entries.split_at(entries.iter().take_while(fits).count().max(1));
        let mut name_at = block.len() * ENTRY;
        for (name, node) in block {
            let (offset, type_code) = places[*node];
            bytes.extend(((offset / INODE_UNIT) as u64).to_le_bytes());
            bytes.extend(u16::try_from(name_at)?.to_le_bytes());
            bytes.extend([type_code, 0]);
            name_at += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, _)| name));
        entries = rest;
    }
    Ok(bytes)
}
