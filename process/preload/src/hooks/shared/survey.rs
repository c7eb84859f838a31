//! Finds the shared memory of all of the program's processes, in their mappings and descriptors.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use process::launch::limits;
use rustix::fs::{self, CWD, FileType, Stat};

use super::holdings::{Holding, Holdings, Name};
use crate::message::Line;
use crate::procfs::{Mapping, for_each_mapping, for_each_number, is_a_wiper};
use crate::sys::{self, PAGE_SIZE, word};

const MEMFD: &[u8] = b"/memfd:";
const SEGMENT: &[u8] = b"/SYSV";
const HUGE_FILE: &[u8] = b"/dev/hugepages/";
/// How the kernel's names for such mappings start.
const COUNTED: [&[u8]; 6] = [
    MEMFD,
    SEGMENT,
    HUGE_FILE,
    b"/dev/zero (deleted)",
    b"/anon_hugepage",
    b"[anon_shmem:",
];
/// The page for the key of a lock, on a kernel without secret memory.
const KEY_PAGE: &[u8] = b"/memfd:cryptvmm (deleted)";
/// The page for errors, which the pager marks with this access.
const RELAY: &[u8] = b"-w-s";

/// What a descriptor is.
pub enum Kind {
    /// A memfd, or a file of huge pages.
    Counted(Holding),
    /// `/dev/zero`, whose mappings are anonymous.
    Zeros,
    Other,
}

pub fn kind_of(descriptor: c_int) -> Kind {
    sys::look_at(descriptor, |file| kind_of_open(descriptor, file)).unwrap_or(Kind::Other)
}

fn kind_of_open(descriptor: c_int, file: BorrowedFd<'_>) -> Option<Kind> {
    let about = fs::fstat(file).ok()?;
    let is_huge = || {
        let is_hugetlbfs = |system: fs::StatFs| system.f_type == libc::HUGETLBFS_MAGIC;
        about.st_blksize >= 2 << 20 && fs::fstatfs(file).is_ok_and(is_hugetlbfs)
    };
    let is_memfd = || {
        let link = Line::of(format_args!("/proc/thread-self/fd/{descriptor}"));
        // Without `/proc`, a deleted file of a tmpfs looks the same.
        leads_to(&link, &[MEMFD]).unwrap_or_else(|| fs::fcntl_get_seals(file).is_ok())
    };
    match FileType::from_raw_mode(about.st_mode) {
        FileType::CharacterDevice if about.st_rdev == fs::makedev(1, 5) => Some(Kind::Zeros),
        FileType::RegularFile if is_huge() || (about.st_nlink == 0 && is_memfd()) => {
            let mut object = file_like(&about);
            (object.descriptor, object.is_huge) = (Some(descriptor), is_huge());
            Some(Kind::Counted(object))
        }
        _ => None,
    }
}

fn file_like(about: &Stat) -> Holding {
    let bytes = about.st_size.max(about.st_blocks.saturating_mul(512));
    let pages = usize::try_from(bytes).unwrap_or(0).div_ceil(PAGE_SIZE);
    Holding::new(Name::File(about.st_dev, about.st_ino), pages).exact()
}

/// Whether the target of a `link` has one of these `starts`, if it can be read.
fn leads_to(link: &Line, starts: &[&[u8]]) -> Option<bool> {
    let mut target = [0; 16];
    fs::readlinkat_raw(CWD, link.as_str(), &mut target[..]).ok()?;
    Some(starts.iter().any(|start| target.starts_with(start)))
}

/// The System V segment with this `id`, if there is one.
pub fn segment(id: c_int) -> Option<Holding> {
    let pages = sys::segment_bytes(id)?.div_ceil(PAGE_SIZE);
    Some(Holding::new(Name::Segment(id), pages).exact())
}

pub fn has_any_descriptor() -> bool {
    let mut has_any = false;
    for_each_number(&Line::of("/proc/self/fd"), |descriptor| {
        has_any |= matches!(kind_of(descriptor), Kind::Counted(_));
    });
    has_any
}

/// Brings `holdings` up to date. Returns false if `/proc` is out of reach, as after `chroot`. Then it
/// only drops what this process has let go of.
pub fn update(holdings: &mut Holdings) -> bool {
    for object in &mut holdings.table {
        object.is_seen = false;
    }
    let (overflow, own) = (std::mem::take(&mut holdings.overflow), sys::process_id());
    let has_looked = for_each_mapping("thread-self", |mapping| {
        if let Some(object) = counted(&mapping, holdings) {
            holdings.note(object.mapped_at(mapping.addresses.start));
        }
    });
    if !has_looked {
        holdings.overflow = overflow;
        holdings.table.retain(|it| is_held_unseen(it));
        return false;
    }
    for_each_number(&Line::of("/proc/thread-self/fd"), |descriptor| {
        if let Kind::Counted(object) = kind_of(descriptor) {
            holdings.note(object);
        }
    });
    if let Some(tag) = tag_of(0) {
        for_each_number(&Line::of("/proc"), |id| {
            if word(id) != own && tag_of(id) == Some(tag) && !is_a_wiper(word(id)) {
                note_process(holdings, id);
            }
        });
    }
    let is_a_segment = |name| matches!(name, Name::Segment(id) if segment(id).is_some());
    let table = &mut holdings.table;
    table.retain(|it| it.is_seen || is_a_segment(it.name));
    true
}

fn is_held_unseen(object: &Holding) -> bool {
    let is_mapped = |at| sys::call(libc::SYS_msync, [at, 1, word(libc::MS_ASYNC)]) == 0;
    let is_open =
        |descriptor| matches!(kind_of(descriptor), Kind::Counted(it) if it.name == object.name);
    match (object.name, object.address, object.descriptor) {
        (Name::Segment(id), ..) => segment(id).is_some(),
        // It is another process's.
        (_, None, None) => true,
        (_, at, descriptor) => at.is_some_and(is_mapped) || descriptor.is_some_and(is_open),
    }
}

fn note_process(holdings: &mut Holdings, id: c_int) {
    for_each_mapping(id, |mapping| {
        if let Some(object) = counted(&mapping, holdings) {
            holdings.note(object);
        }
    });
    for_each_number(&Line::of(format_args!("/proc/{id}/fd")), |descriptor| {
        let link = Line::of(format_args!("/proc/{id}/fd/{descriptor}"));
        // The link comes first, for any other file may be on a disk that hangs.
        if leads_to(&link, &[MEMFD, HUGE_FILE]) == Some(true)
            && let Ok(about) = fs::stat(link.as_str())
        {
            holdings.note(file_like(&about));
        }
    });
}

/// The object at `address`, if it counts, once `len` bytes from there on are mapped.
pub fn mapped_at(holdings: &Holdings, address: usize, len: usize) -> Option<Holding> {
    let mut found = None;
    for_each_mapping("thread-self", |mut mapping| {
        if mapping.addresses.contains(&address) {
            mapping.addresses.end = address.saturating_add(len);
            found = counted(&mapping, holdings);
        }
    });
    found
}

/// That of a process, or with 0 that of this one.
fn tag_of(id: c_int) -> Option<u64> {
    sys::soft_limit(id, limits::TAG).filter(|&tag| tag != u64::MAX)
}

fn counted(mapping: &Mapping, holdings: &Holdings) -> Option<Holding> {
    let end = mapping.offset.saturating_add(mapping.addresses.len());
    let pages = end.div_ceil(PAGE_SIZE);
    let file = Name::File(mapping.device, mapping.inode);
    if pages == 1 && (mapping.access == RELAY || mapping.path == KEY_PAGE) {
        None
    } else if mapping.path.starts_with(SEGMENT) {
        let id = mapping.inode.try_into().ok()?;
        Some(segment(id).unwrap_or(Holding::new(Name::Segment(id), pages)))
    } else {
        let is_counted = COUNTED.iter().any(|start| mapping.path.starts_with(start));
        (is_counted || holdings.find(file).is_some()).then_some(Holding::new(file, pages))
    }
}
