//! Reads `/proc/PID/smaps` (Linux: `filesystems/proc`).

use std::ops::Range;

use memory_backend::PAGE_SIZE;

/// Tells one file from another: its device and its inode.
pub(crate) type FileId = (u64, u64);

/// One mapping. Its counts are in pages.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Mapping<'text> {
    pub(crate) addresses: Range<usize>,
    pub(crate) is_shared: bool,
    pub(crate) offset: u64,
    pub(crate) file: FileId,
    pub(crate) name: &'text str,
    pub(crate) resident: usize,
    pub(crate) anonymous: usize,
    pub(crate) huge: usize,
    flags: &'text str,
}

impl Mapping<'_> {
    pub(crate) fn has(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|other| other == flag)
    }
}

fn heading(line: &str) -> Option<Mapping<'_>> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
    let is_shared = fields.next()?.ends_with('s');
    let offset = u64::from_str_radix(fields.next()?, 16).ok()?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let [major, minor] = [major, minor].map(|hex| u32::from_str_radix(hex, 16).ok());
    Some(Mapping {
        addresses: start?..end?,
        is_shared,
        offset,
        file: (
            rustix::fs::makedev(major?, minor?),
            fields.next()?.parse().ok()?,
        ),
        name: fields.next().unwrap_or_default().trim_start(),
        ..Mapping::default()
    })
}

/// The pages of a value such as `  8 kB`.
pub(crate) fn pages(value: &str) -> usize {
    let kib = value.trim().trim_end_matches(" kB").parse::<usize>();
    kib.unwrap_or(0) / (PAGE_SIZE >> 10)
}

pub(crate) fn parse(text: &str) -> Vec<Mapping<'_>> {
    let mut all: Vec<Mapping> = Vec::new();
    for line in text.lines() {
        if let Some(mapping) = heading(line) {
            all.push(mapping);
        } else if let (Some(last), Some((key, value))) = (all.last_mut(), line.split_once(':')) {
            match key {
                "Rss" => last.resident = pages(value),
                "Anonymous" => last.anonymous = pages(value),
                "Shared_Hugetlb" | "Private_Hugetlb" => last.huge += pages(value),
                "VmFlags" => last.flags = value,
                _ => {}
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_go_to_their_mapping_whatever_its_name() {
        let text = "1000-3000 rw-s 00002000 00:1a 77     /memfd:Rss: 9 kB (deleted)
Rss:                   8 kB
Private_Hugetlb:    2048 kB
VmFlags: rd wr sh
3000-4000 rw-p 00000000 00:00 0
Anonymous:             4 kB
VmFlags: rd wr um";
        let [shared, private] = &parse(text)[..] else {
            panic!("there are two");
        };
        assert_eq!(
            (shared.resident, shared.huge, shared.anonymous),
            (2, 512, 0)
        );
        assert_eq!((shared.file, shared.offset), ((0x1a, 77), 0x2000));
        assert!(shared.is_shared && shared.has("sh") && shared.name.starts_with("/memfd:Rss"));
        assert_eq!(
            (private.addresses.clone(), private.anonymous),
            (0x3000..0x4000, 1)
        );
        assert!(!private.is_shared && private.has("um") && !private.has("sh"));
    }
}
