//! Go's runtime makes its own system calls, which no hook sees. Only with cgo does it take its heap
//! from libc, and even then it starts programs and frees pages by itself.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::io::pread;

use super::refusal::{Refusal, can_lock};

const SECTION_BYTES: u64 = 64;
const SHT_DYNSYM: u32 = 11;
/// The linker keeps these functions, and their names, only if the program can reach them.
const STARTERS: [&[u8]; 2] = [b"\0syscall.forkExec\0", b"\0syscall.Exec\0"];

struct Section {
    kind: u32,
    bytes: Range<u64>,
    link: u32,
}

/// Refuses an ELF `file`, which starts with `head`, if it is a Go program that would go wrong.
pub(super) fn check(file: BorrowedFd<'_>, head: &[u8]) -> Result<(), Refusal> {
    let table = u64::from_le_bytes(field(head, 40));
    let [count, names] = [60, 62].map(|at| u32::from(u16::from_le_bytes(field(head, at))));
    let section = |index: u32| {
        let mut header = [0; 64];
        let at = table.saturating_add(SECTION_BYTES * u64::from(index));
        pread(file, &mut header, at).ok()?;
        let [start, len] = [24, 32].map(|at| u64::from_le_bytes(field(&header, at)));
        Some(Section {
            kind: u32::from_le_bytes(field(&header, 4)),
            bytes: start..start.saturating_add(len),
            link: u32::from_le_bytes(field(&header, 40)),
        })
    };
    let has = |section: Option<Section>, name: &[u8]| {
        section.is_some_and(|section| holds(file, section.bytes, &[name]))
    };
    if !has(section(names), b".go.buildinfo\0") {
        return Ok(());
    }
    let symbols = (0..count).map_while(section).find(|s| s.kind == SHT_DYNSYM);
    if !has(symbols.and_then(|symbols| section(symbols.link)), b"mmap\0") {
        Err(Refusal::PureGo)
    } else if holds(file, 0..u64::MAX, &STARTERS) {
        Err(Refusal::GoStartsPrograms)
    } else if !can_lock() {
        Err(Refusal::GoWithoutLocking)
    } else {
        Ok(())
    }
}

/// Whether any of the short `words` lies in these `bytes` of the file.
fn holds(file: BorrowedFd<'_>, mut bytes: Range<u64>, words: &[&[u8]]) -> bool {
    const OVERLAP: usize = 32;
    let mut piece = [0; 4096];
    loop {
        let left = usize::try_from(bytes.end - bytes.start).unwrap_or(usize::MAX);
        let len = pread(file, &mut piece, bytes.start).unwrap_or(0).min(left);
        let is_there = |word: &&[u8]| memchr::memmem::find(&piece[..len], word).is_some();
        if words.iter().any(is_there) {
            return true;
        } else if len < piece.len() {
            return false;
        }
        bytes.start += (len - OVERLAP) as u64;
    }
}

pub(super) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| bytes[at + byte])
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_word_is_found_across_pieces_and_only_inside_the_range() {
        for at in 4050..4110 {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(STARTERS[0], at).unwrap();
            let end = at + STARTERS[0].len() as u64;
            let found = |bytes| holds(file.as_fd(), bytes, &STARTERS);
            assert!(found(0..u64::MAX) && found(0..end));
            assert!(!found(0..end - 1) && !found(at + 1..u64::MAX));
        }
    }
}
