//! What a process holds in plaintext, by the kernel's account.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memory_backend::PAGE_SIZE;

use crate::census::{self, Process};
use crate::smaps::{self, FileId, Mapping};

/// Why pages are not ours to seal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    NoPager,
    Closed,
    Shared,
    Memfd,
    SharedFile,
    Huge,
    Raw,
    PrivateFile,
    Environment,
}

impl Kind {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::NoPager => "a process that runs without the library",
            Self::Closed => "a process that the server may not inspect, ciphertext included",
            Self::Shared => "shared memory",
            Self::Memfd => "memfds",
            Self::SharedFile => "shared mappings of files",
            Self::Huge => "huge pages",
            Self::Raw => "mappings made by raw system calls",
            Self::PrivateFile => "written pages of private file mappings",
            Self::Environment => "the arguments and the environment",
        }
    }
}

/// The pages of one process.
#[derive(Default)]
pub(crate) struct Account {
    /// In the mappings that its pager serves.
    pub(crate) paged: usize,
    /// In the pager's own mappings, of which Crypt is by far the largest.
    pub(crate) pagers: usize,
    pub(crate) private: BTreeMap<Kind, usize>,
    pub(crate) shared: HashMap<FileId, Kind>,
}

/// The shared files of all processes. A page stays in such a file when the process that touched
/// it ends, so no process's own count will do.
#[derive(Default)]
pub(crate) struct SharedFiles(HashMap<FileId, SharedFile>);

#[derive(Default)]
struct SharedFile {
    /// If the file itself could be asked.
    whole: Option<usize>,
    /// By offset and length.
    windows: HashMap<(u64, usize), Window>,
}

#[derive(Default)]
struct Window {
    /// The most that any process has mapped.
    mapped: usize,
    /// What a pager has counted.
    present: Option<usize>,
    /// What to assume if none can.
    at_most: usize,
}

impl SharedFiles {
    pub(crate) fn pages_of(&self, file: FileId) -> usize {
        let Some(SharedFile { whole, windows }) = self.0.get(&file) else {
            return 0;
        };
        let counted = |window: &Window| window.present.unwrap_or(window.at_most).max(window.mapped);
        let mapped = windows.values().map(|window| window.mapped).max();
        whole.map_or_else(
            || windows.values().map(counted).sum(),
            |all| all.max(mapped.unwrap_or(0)),
        )
    }

    pub(crate) fn total(&self) -> usize {
        self.0.keys().map(|&file| self.pages_of(file)).sum()
    }

    fn add(&mut self, mapping: &Mapping, kind: Kind, folder: &Path, count: CountPresent) {
        let Range { start, end } = mapping.addresses;
        let (file, is_in_ram) = (
            self.0.entry(mapping.file).or_default(),
            kind != Kind::SharedFile,
        );
        if is_in_ram && file.whole.is_none() {
            // Only root may.
            let about = fs::metadata(folder.join(format!("map_files/{start:x}-{end:x}")));
            file.whole = about.ok().map(|about| pages_in(&about));
        }
        let window = file
            .windows
            .entry((mapping.offset, end - start))
            .or_default();
        window.mapped = window.mapped.max(mapping.resident + mapping.huge);
        window.at_most = if is_in_ram {
            (end - start) / PAGE_SIZE
        } else {
            0
        };
        if file.whole.is_none() && window.present.is_none() {
            window.present = count(start..end);
        }
    }
}

/// Asks the process's pager how many pages of a shared mapping are in RAM.
type CountPresent<'pager> = &'pager dyn Fn(Range<usize>) -> Option<usize>;

fn pages_in(file: &fs::Metadata) -> usize {
    usize::try_from(file.blocks() * 512).unwrap_or(usize::MAX) / PAGE_SIZE
}

/// `None` for a mapping that is private, or of a file that the process cannot write.
fn shared_kind(mapping: &Mapping) -> Option<Kind> {
    const IN_RAM: [&str; 5] = [
        "/dev/zero",
        "/dev/shm/",
        "/SYSV",
        "/secretmem",
        "[anon_shmem",
    ];
    if !mapping.is_shared {
        None
    } else if mapping.has("ht") {
        Some(Kind::Huge)
    } else if mapping.name.starts_with("/memfd:") {
        Some(Kind::Memfd)
    } else if IN_RAM.iter().any(|start| mapping.name.starts_with(start)) {
        Some(Kind::Shared)
    } else {
        mapping.has("sh").then_some(Kind::SharedFile)
    }
}

fn private_kind(mapping: &Mapping, has_pager: bool) -> Kind {
    match mapping.file {
        _ if !has_pager => Kind::NoPager,
        _ if mapping.has("ht") => Kind::Huge,
        _ if mapping.has("gd") => Kind::Environment,
        (_, 0) => Kind::Raw,
        _ => Kind::PrivateFile,
    }
}

impl Account {
    /// Its shared files are added to `files`. `resident` is what its pager reports, if it answers.
    pub(crate) fn of(
        process: &Process,
        resident: Option<usize>,
        files: &mut SharedFiles,
        count: CountPresent,
    ) -> Self {
        let (folder, mut account) = (process.folder(), Self::default());
        let Ok(text) = census::read(folder.join("smaps")) else {
            let all = all_but_files(&folder).saturating_sub(resident.unwrap_or(0));
            account.private.insert(Kind::Closed, all);
            return account;
        };
        let mappings = smaps::parse(&text);
        let is_paged = |mapping: &Mapping| mapping.has("um") && mapping.has("wf");
        let has_pager = resident.is_some() || mappings.iter().any(is_paged);
        for mapping in &mappings {
            // These flags are the marks of `memory_backend::space::OWN_MARKS`.
            let is_the_pagers = has_pager && mapping.has("rr") && mapping.has("dd");
            if is_paged(mapping) {
                account.paged += mapping.resident;
            } else if is_the_pagers {
                account.pagers += mapping.resident;
            } else if let Some(kind) = shared_kind(mapping) {
                files.add(mapping, kind, &folder, count);
                account.shared.insert(mapping.file, kind);
            } else {
                let pages = account.private.entry(private_kind(mapping, has_pager));
                *pages.or_default() += mapping.anonymous + mapping.huge;
            }
        }
        for about in memfds(&folder) {
            let file = (about.dev(), about.ino());
            files.0.entry(file).or_default().whole = Some(pages_in(&about));
            account.shared.entry(file).or_insert(Kind::Memfd);
        }
        account
    }
}

/// Those that the process has open, mapped or not.
fn memfds(folder: &Path) -> impl Iterator<Item = fs::Metadata> {
    let links = fs::read_dir(folder.join("fd"))
        .into_iter()
        .flatten()
        .flatten();
    let is_memfd = |name: &Path| name.as_os_str().as_encoded_bytes().starts_with(b"/memfd:");
    let memfds = links.filter(move |link| fs::read_link(link.path()).is_ok_and(|n| is_memfd(&n)));
    memfds.filter_map(|link| fs::metadata(link.path()).ok())
}

/// The totals that anybody may read.
fn all_but_files(folder: &Path) -> usize {
    let status = census::read(folder.join("status")).unwrap_or_default();
    let values = status.lines().filter_map(|line| line.split_once(':'));
    let values = values.filter(|(key, _)| ["RssAnon", "RssShmem", "HugetlbPages"].contains(key));
    values.map(|(_, value)| smaps::pages(value)).sum()
}
