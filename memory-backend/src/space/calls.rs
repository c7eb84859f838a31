//! Makes the program's calls that change its mappings, and keeps the tables in step.

use std::io;
use std::ops::Range;

use libc::{EINVAL, ENOMEM};

use super::paging::Fate;
use super::table::Entry;
use super::{Space, Traits};
use crate::sys::foreign::word;
use crate::{Fatal, PAGE_SIZE, host};

const MADV_COLLAPSE: i32 = 25;

/// The outcome of a call.
pub enum Answer {
    /// What the system call returned.
    Done(io::Result<usize>),
    /// No paged memory is involved, so the program can make the call itself.
    NotPaged,
}

/// What kind of memory is adopted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// Private, anonymous memory.
    Anonymous,
    /// The main thread's stack.
    Stack,
    /// A private, writable mapping of a file. It becomes anonymous.
    File,
    /// The same, or anonymous memory, of a library that may be unloaded.
    Plugin {
        /// Whether it is a mapping of the file.
        is_file: bool,
    },
}

fn refusal(code: i32) -> Answer {
    Answer::Done(Err(io::Error::from_raw_os_error(code)))
}

/// The pages of a range, or none if the kernel would refuse it.
fn pages(address: usize, len: usize) -> Range<usize> {
    match address.checked_add(len) {
        Some(end) if address.is_multiple_of(PAGE_SIZE) && end < 1 << 56 => {
            address / PAGE_SIZE..end.div_ceil(PAGE_SIZE)
        }
        _ => 0..0,
    }
}

impl Space {
    /// Whether any of the range is paged.
    pub fn overlaps(&self, address: usize, len: usize) -> bool {
        let start = address - address % PAGE_SIZE;
        let pages = pages(start, len.saturating_add(address - start));
        !pages.is_empty() && self.regions.overlaps(&pages)
    }

    /// `mmap`, of private and anonymous memory.
    pub fn mmap(&mut self, [address, len, protection, flags]: [usize; 4]) -> Result<Answer, Fatal> {
        let flags = flags & !word(libc::MAP_POPULATE | libc::MAP_LOCKED | libc::MAP_GROWSDOWN);
        if flags & word(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == word(libc::MAP_FIXED) {
            self.vacate(pages(address, len))?;
        }
        let arguments = [address, len, protection, flags, usize::MAX, 0];
        let start = match self.program.call(libc::SYS_mmap, arguments) {
            Ok(start) => start,
            failure => return Ok(Answer::Done(failure)),
        };
        if self.claim(pages(start, len), Traits::default())?.is_err() {
            let _ = self
                .program
                .call(libc::SYS_munmap, [start, len, 0, 0, 0, 0]);
            return Ok(refusal(ENOMEM));
        }
        Ok(Answer::Done(Ok(start)))
    }

    /// `munmap`.
    pub fn munmap(&mut self, address: usize, len: usize) -> Result<Answer, Fatal> {
        if !self.overlaps(address, len) {
            return Ok(Answer::NotPaged);
        }
        self.discard(pages(address, len))?;
        let result = self
            .program
            .call(libc::SYS_munmap, [address, len, 0, 0, 0, 0]);
        if result.is_ok() {
            self.forget(pages(address, len))?;
        }
        Ok(Answer::Done(result))
    }

    /// `brk`, which returns the break whether or not it has moved.
    pub fn brk(&mut self, wanted: usize) -> Result<usize, Fatal> {
        let program = self.program;
        let brk = |to| {
            (program.call(libc::SYS_brk, [to, 0, 0, 0, 0, 0]))
                .map_err(Fatal::during("move the break"))
        };
        let before = brk(0)?;
        let [old, new] = [before, wanted].map(|address| address.div_ceil(PAGE_SIZE));
        if wanted != 0 && new < old {
            self.vacate(new..old)?;
        }
        let after = brk(wanted)?;
        if after == wanted && new < old {
            self.forget(new..old)?;
        } else if after == wanted && new > old && self.claim(old..new, Traits::default())?.is_err()
        {
            return brk(before);
        }
        Ok(after)
    }

    /// `mremap`.
    pub fn mremap(&mut self, arguments: [usize; 5]) -> Result<Answer, Fatal> {
        let [from, old_len, new_len, flags, to] = arguments;
        let is_fixed = flags & word(libc::MREMAP_FIXED) != 0;
        let leaves_source = flags & word(libc::MREMAP_DONTUNMAP) != 0;
        let source = pages(from, old_len);
        let traits = self.regions.get(&source.start).copied();
        if traits.is_none() && !(is_fixed && self.overlaps(to, new_len)) {
            return Ok(Answer::NotPaged);
        }
        let program = self.program;
        let call = |flags| program.call(libc::SYS_mremap, [from, old_len, new_len, flags, to, 0]);
        let stays = source.len().min(new_len.div_ceil(PAGE_SIZE));
        let tail = source.start + stays..source.end;
        self.vacate(tail.clone())?;
        let in_place = (flags == word(libc::MREMAP_MAYMOVE)).then(|| call(0).ok());
        let result = match in_place.flatten() {
            Some(start) => Ok(start),
            None => {
                // A wipe would not find frames that had moved before the table knew.
                self.vacate(source.clone())?;
                self.vacate(if is_fixed { pages(to, new_len) } else { 0..0 })?;
                call(flags)
            }
        };
        let Ok(start) = result else {
            return Ok(Answer::Done(result));
        };
        let (target, failed) = (
            pages(start, new_len),
            Fatal::during("page a remapped range"),
        );
        self.forget(tail)?;
        match traits {
            None => self.forget(target)?,
            Some(traits) if start == from => {
                (self.claim(target.start + stays..target.end, traits)?).map_err(failed)?;
            }
            Some(traits) => {
                self.claim(target.clone(), traits)?.map_err(&failed)?;
                self.renumber(source.clone(), target.start);
                if leaves_source {
                    self.frames.lock(&program.at(source)).map_err(failed)?;
                } else {
                    self.forget(source)?;
                }
            }
        }
        Ok(Answer::Done(result))
    }

    fn renumber(&mut self, source: Range<usize>, first: usize) {
        for (old, entry) in self.table.in_use(source.clone()) {
            let new = old - source.start + first;
            self.table.set(new, entry);
            self.table.set(old, Entry::default());
            if entry.in_clear {
                let [old, new] = [old, new].map(|page| self.index(page));
                self.policy.lists.remove(old);
                self.policy.lists.spared(new);
            }
        }
    }

    /// `madvise`. Advice that would undo the protection is accepted, and not followed.
    pub fn madvise(&mut self, address: usize, len: usize, advice: i32) -> Result<Answer, Fatal> {
        let all = pages(address, len);
        if all.is_empty() || !self.regions.overlaps(&all) {
            return Ok(Answer::NotPaged);
        }
        let program = self.program;
        let advise = |pages: Range<usize>| program.at(pages.clone()).advise(0..pages.len(), advice);
        let parts = self.regions.overlapping(&all);
        let parts =
            parts.map(|(part, traits)| (part.start.max(all.start)..part.end.min(all.end), *traits));
        let mut result = Ok(());
        for (part, mut traits) in parts.collect::<Vec<_>>() {
            match advice {
                libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | libc::MADV_FREE => {
                    self.discard(part.clone())?;
                }
                libc::MADV_WIPEONFORK => traits.wipe_on_fork = true,
                libc::MADV_KEEPONFORK => traits.wipe_on_fork = false,
                libc::MADV_DONTFORK | libc::MADV_DOFORK => match advise(part.clone()) {
                    Ok(()) => traits.dont_fork = advice == libc::MADV_DONTFORK,
                    failure => result = failure,
                },
                libc::MADV_NORMAL..=libc::MADV_WILLNEED
                | libc::MADV_MERGEABLE..=libc::MADV_DODUMP
                | libc::MADV_COLD..=libc::MADV_POPULATE_WRITE
                | MADV_COLLAPSE => {}
                // As on an older kernel. For guard pages, libc falls back to `mprotect`.
                _ => return Ok(refusal(EINVAL)),
            }
            self.regions.insert(part, traits);
        }
        for gap in self.regions.gaps(&all) {
            result = result.and(advise(gap));
        }
        Ok(Answer::Done(result.map(|()| 0)))
    }

    /// Seals what a range holds, and pages it from now on. No thread may be using it.
    pub fn adopt(&mut self, address: usize, len: usize, source: Source) -> Result<(), Fatal> {
        let all = pages(address, len);
        let is_plugin = matches!(source, Source::Plugin { .. });
        let is_file = matches!(source, Source::File | Source::Plugin { is_file: true });
        if all.is_empty() {
            return Ok(());
        } else if is_plugin {
            self.forget(all.clone())?;
        }
        let failed = Fatal::during("take over the program's memory");
        for part in self.regions.gaps(&all).collect::<Vec<_>>() {
            let mapping = self.program.at(part.clone());
            // The kernel says that a page in swap has no frame.
            let mut used: Vec<_> = Vec::new();
            if is_file || host::has_swap() {
                used.extend(mapping.all());
            } else {
                (mapping.for_each_present(|page| used.push(page))).map_err(&failed)?;
            }
            let slots = (used.iter().map(|&page| self.seal_a_copy(part.start + page)))
                .collect::<Result<Vec<_>, _>>()?;
            for (&page, _) in used.iter().zip(&slots).filter(|(_, slot)| slot.is_some()) {
                mapping.wipe(page..page + 1);
            }
            if is_file {
                let protection = word(libc::PROT_READ | libc::PROT_WRITE);
                let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
                let (start, len) = (part.start * PAGE_SIZE, mapping.len());
                let arguments = [start, len, protection, flags, usize::MAX, 0];
                (self.program.call(libc::SYS_mmap, arguments)).map_err(&failed)?;
            }
            let traits = Traits {
                grows_down: source == Source::Stack,
                is_plugin,
                ..Traits::default()
            };
            (self
                .claim(part.clone(), traits)?
                .and_then(|()| mapping.release(mapping.all())))
            .map_err(&failed)?;
            for (page, slot) in used
                .into_iter()
                .zip(slots)
                .filter(|(_, slot)| slot.is_some())
            {
                self.table.set(part.start + page, Entry::sealed(slot));
            }
        }
        Ok(())
    }

    /// The loader is about to unmap some plugins, and does not say which.
    pub fn before_unloading(&mut self) -> Result<(), Fatal> {
        (self.plugins(0..usize::MAX).into_iter()).try_for_each(|part| self.vacate(part))
    }

    /// The loader has unmapped the plugin that had this range.
    pub fn unloaded(&mut self, address: usize, len: usize) -> Result<(), Fatal> {
        (self.plugins(pages(address, len)).into_iter()).try_for_each(|part| self.forget(part))
    }

    fn plugins(&self, within: Range<usize>) -> Vec<Range<usize>> {
        let plugins = self
            .regions
            .overlapping(&within)
            .filter(|(_, traits)| traits.is_plugin);
        (plugins.map(|(part, _)| part.start.max(within.start)..part.end.min(within.end))).collect()
    }

    /// Starts to page a new range, as zeros. The inner error is the kernel's refusal.
    fn claim(&mut self, pages: Range<usize>, traits: Traits) -> Result<io::Result<()>, Fatal> {
        if pages.is_empty() {
            return Ok(Ok(()));
        }
        self.forget(pages.clone())?;
        let mapping = self.program.at(pages.clone());
        let protect = || {
            mapping.prefer(libc::MADV_NOHUGEPAGE)?;
            mapping.advise(mapping.all(), libc::MADV_DONTDUMP)?;
            // A frame that a child shared could be neither moved nor wiped.
            mapping.advise(mapping.all(), libc::MADV_WIPEONFORK)?;
            mapping.exempt_from_numa_balancing()?;
            self.frames.lock(&mapping)?;
            self.frames.uffd.register(&mapping)
        };
        Ok(protect().map(|()| self.regions.insert(pages, traits)))
    }

    /// Seals the Clear pages of a range, before a call that will drop them if it succeeds.
    fn vacate(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        self.take_out(&self.clear_in(pages), Fate::Seal).map(drop)
    }

    /// Makes zero pages of a range that is still mapped.
    fn discard(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        self.take_out(&self.clear_in(pages.clone()), Fate::Destroy)?;
        self.erase(pages)
    }

    /// Stops paging a range that has been unmapped or replaced.
    pub(super) fn forget(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        if !pages.is_empty() {
            self.regions.remove(pages.clone());
        }
        self.erase(pages)
    }

    pub(super) fn erase(&mut self, pages: Range<usize>) -> Result<(), Fatal> {
        self.kept.retain(|(page, _)| !pages.contains(page));
        let entries = self.table.in_use(pages);
        for &(page, _) in &entries {
            let index = self.index(page);
            self.policy.lists.remove(index);
            self.table.set(page, Entry::default());
        }
        (self.store).discard(entries.iter().filter_map(|(_, entry)| entry.slot).collect())
    }
}
