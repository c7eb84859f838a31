//! A model of Linux's anonymous memory and userfaultfd, which checks what the pager asks of it.
//!
//! It rules a window of real memory, so the pager reads and writes frames as ever. A page with no
//! frame holds zeros there. Pages are numbered from address zero, and errors are `errno`s.

use std::collections::BTreeMap;
use std::ops::Range;

use libc::*;

use crate::PAGE_SIZE;
use crate::sys::foreign::pages_of;
use crate::sys::mapping::Mapping;
use crate::units::is_zero;

/// The program's mappings lie in so many pages at the start of the window, and the pager's after them.
const PROGRAMS: usize = 32;
const WINDOW: usize = 512;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;

pub type Frame = u32;

/// Neighbours that agree in all of this are one mapping.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Flags {
    pub protection: i32,
    pub is_locked: bool,
    pub is_watched: bool,
    mark: i32,
    wipe_on_fork: bool,
    dont_fork: bool,
    dont_dump: bool,
}

pub struct Kernel {
    window: Mapping,
    pub pages: BTreeMap<usize, Flags>,
    pub frames: BTreeMap<usize, Frame>,
    pub pinned: Vec<Frame>,
    /// The pages that threads wait for, and whether the pager has been told.
    pub faults: BTreeMap<usize, bool>,
    /// No more frames than this may exist.
    pub bound: usize,
    last_frame: Frame,
}

fn bytes_of(page: usize) -> &'static mut [u8] {
    // SAFETY: the page lies in the window, and each slice is dropped at once.
    unsafe { std::slice::from_raw_parts_mut((page * PAGE_SIZE) as *mut u8, PAGE_SIZE) }
}

pub fn word_of(page: usize) -> u64 {
    u64::from_ne_bytes(bytes_of(page)[..8].try_into().unwrap())
}

pub fn set_word(page: usize, value: u64) {
    bytes_of(page)[..8].copy_from_slice(&value.to_ne_bytes());
}

pub fn span(address: usize, len: usize) -> Range<usize> {
    address / PAGE_SIZE..(address + len).div_ceil(PAGE_SIZE)
}

fn unless(is_wrong: bool, errno: i32) -> Result<(), i32> {
    if is_wrong { Err(errno) } else { Ok(()) }
}

impl Kernel {
    pub fn new() -> Self {
        Self {
            window: Mapping::anonymous(WINDOW).unwrap(),
            pages: BTreeMap::new(),
            frames: BTreeMap::new(),
            pinned: Vec::new(),
            faults: BTreeMap::new(),
            bound: usize::MAX,
            last_frame: 0,
        }
    }

    pub fn window(&self) -> Range<usize> {
        pages_of(&self.window)
    }

    pub fn programs(&self) -> Range<usize> {
        self.window().start..self.window().start + PROGRAMS
    }

    pub fn holds_plaintext(&self) -> bool {
        self.frames.keys().any(|&page| !is_zero(bytes_of(page)))
    }

    pub fn check_bound(&self) {
        assert!(self.frames.len() <= self.bound, "the bound is passed");
    }

    fn add_frame(&mut self, page: usize) {
        self.last_frame += 1;
        self.frames.insert(page, self.last_frame);
        self.check_bound();
    }

    fn free_frames(&mut self, pages: Range<usize>) {
        for page in pages.filter(|page| self.frames.remove(page).is_some()) {
            assert!(is_zero(bytes_of(page)), "a frame is freed unwiped");
        }
    }

    fn move_frame(&mut self, from: usize, to: usize) {
        if let Some(frame) = self.frames.remove(&from) {
            self.frames.insert(to, frame);
            bytes_of(to).swap_with_slice(bytes_of(from));
        }
    }

    /// A read or a write by the pager, for which nobody would answer a fault.
    pub fn touch(&mut self, pages: Range<usize>, access: i32) {
        for page in pages {
            let flags = self.pages.get(&page).expect("the pager touches a hole");
            assert!(flags.protection & access != 0, "the pager gets SIGSEGV");
            if !self.frames.contains_key(&page) {
                assert!(!flags.is_watched, "the pager waits for itself");
                self.add_frame(page);
            }
        }
    }

    fn is_free(&self, pages: Range<usize>) -> bool {
        self.pages.range(pages).next().is_none()
    }

    /// The mapping that has `page`.
    fn mapping_at(&self, page: usize) -> Range<usize> {
        let differs = |other: &usize| self.pages.get(other) != Some(&self.pages[&page]);
        (0..page).rfind(differs).unwrap() + 1..(page..).find(differs).unwrap()
    }

    /// The flags of `pages`, if they lie in one mapping.
    fn flags_of(&self, pages: &Range<usize>) -> Option<Flags> {
        let flags = self.pages.get(&pages.start)?;
        let is_one = pages
            .clone()
            .all(|page| self.pages.get(&page) == Some(flags));
        is_one.then_some(*flags)
    }

    /// It goes on past a hole, and then fails.
    pub fn change(&mut self, pages: Range<usize>, how: impl Fn(&mut Flags)) -> Result<(), i32> {
        let changed = self.pages.range_mut(pages.clone()).map(|(_, it)| how(it));
        unless(changed.count() < pages.len(), ENOMEM)
    }

    pub fn unmap(&mut self, pages: Range<usize>) {
        self.free_frames(pages.clone());
        self.pages.retain(|page, _| !pages.contains(page));
    }

    fn room_for(&self, len: usize) -> Result<usize, i32> {
        let mut places = self.programs().start..=self.programs().end - len;
        places.find(|&at| self.is_free(at..at + len)).ok_or(ENOMEM)
    }

    fn map_at(&mut self, pages: Range<usize>, protection: i32) -> usize {
        self.unmap(pages.clone());
        let flags = Flags {
            protection,
            ..Flags::default()
        };
        self.pages.extend(pages.clone().map(|page| (page, flags)));
        pages.start * PAGE_SIZE
    }

    /// A mapping for the pager, with no neighbour.
    pub fn map_own(&mut self, len: usize) -> usize {
        let mut places = self.programs().end + 1..self.window().end - len;
        let first = places
            .find(|&at| self.is_free(at - 1..at + len + 1))
            .unwrap();
        self.map_at(first..first + len, WRITABLE)
    }

    pub fn call(&mut self, number: c_long, arguments: [usize; 6]) -> Result<usize, i32> {
        let [address, len, third, fourth, fifth, _] = arguments;
        let (pages, last) = (span(address, len), third as i32);
        match number {
            SYS_mmap => return self.map(pages, last, fourth as i32),
            SYS_mremap => {
                return self.remap(pages, third / PAGE_SIZE, fourth as i32, fifth / PAGE_SIZE);
            }
            SYS_munmap => Ok(self.unmap(pages)),
            SYS_madvise => self.advise(pages, last),
            SYS_mprotect | SYS_pkey_mprotect => self.change(pages, |it| it.protection = last),
            SYS_mlock2 => self.change(pages, |it| it.is_locked = true),
            SYS_munlock => self.change(pages, |it| it.is_locked = false),
            SYS_msync => self.change(pages, |_| ()),
            _ => panic!("the model has no call {number}"),
        }
        .map(|()| 0)
    }

    fn map(&mut self, pages: Range<usize>, protection: i32, flags: i32) -> Result<usize, i32> {
        unless(
            flags & MAP_FIXED_NOREPLACE != 0 && !self.is_free(pages.clone()),
            EEXIST,
        )?;
        let first = match flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) {
            0 => self.room_for(pages.len())?,
            _ => pages.start,
        };
        Ok(self.map_at(first..first + pages.len(), protection))
    }

    fn advise(&mut self, pages: Range<usize>, advice: i32) -> Result<(), i32> {
        if advice == MADV_DONTNEED_LOCKED {
            self.free_frames(pages.clone());
        } else if advice == MADV_POPULATE_WRITE {
            self.touch(pages.clone(), PROT_WRITE);
        }
        self.change(pages, |flags| match advice {
            MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL => flags.mark = advice,
            MADV_DONTFORK | MADV_DOFORK => flags.dont_fork = advice == MADV_DONTFORK,
            MADV_WIPEONFORK => flags.wipe_on_fork = true,
            MADV_DONTDUMP => flags.dont_dump = true,
            _ => {}
        })
    }

    fn remap(
        &mut self,
        mut from: Range<usize>,
        len: usize,
        how: i32,
        to: usize,
    ) -> Result<usize, i32> {
        let (is_fixed, stays_mapped) = (how & MREMAP_FIXED != 0, how & MREMAP_DONTUNMAP != 0);
        unless(is_fixed && to < from.end && from.start < to + len, EINVAL)?;
        unless(!self.pages.contains_key(&from.start), EFAULT)?;
        // These stay unmapped if the rest fails.
        if is_fixed {
            self.unmap(to..to + len);
        }
        let grows = len > from.len();
        if !grows {
            self.unmap(from.start + len..from.end);
            from.end = from.start + len;
        }
        let may_stay = !is_fixed && !stays_mapped;
        if may_stay && !grows {
            return Ok(from.start * PAGE_SIZE);
        }
        let flags = self.flags_of(&from).ok_or(EFAULT)?;
        let gained = from.end..from.start + len;
        if may_stay && gained.end <= self.programs().end && self.is_free(gained.clone()) {
            self.pages.extend(gained.map(|page| (page, flags)));
            return Ok(from.start * PAGE_SIZE);
        }
        unless(how & MREMAP_MAYMOVE == 0, ENOMEM)?;
        let to = if is_fixed { to } else { self.room_for(len)? };
        self.pages.extend((to..to + len).map(|page| (page, flags)));
        from.clone()
            .zip(to..)
            .for_each(|(from, to)| self.move_frame(from, to));
        match stays_mapped {
            true => self.change(self.mapping_at(from.start), |it| it.is_locked = false)?,
            false => self.unmap(from),
        }
        // Also of the neighbours that it has merged with.
        self.change(self.mapping_at(to), |it| it.is_watched = false)?;
        Ok(to * PAGE_SIZE)
    }

    /// `UFFDIO_MOVE` of the first page of `len`.
    pub fn move_one(&mut self, from: usize, to: usize, len: usize) -> Result<(), i32> {
        unless(
            ![from, to].iter().all(|page| self.pages.contains_key(page)),
            ENOENT,
        )?;
        let source = self.flags_of(&(from..from + len)).ok_or(EINVAL)?;
        let target = self.flags_of(&(to..to + len)).ok_or(EINVAL)?;
        let agree = (source.protection, source.is_locked) == (target.protection, target.is_locked);
        unless(
            !agree || !target.is_watched || source.protection & PROT_WRITE == 0,
            EINVAL,
        )?;
        unless(self.frames.contains_key(&to), EEXIST)?;
        unless(
            self.pinned.contains(self.frames.get(&from).ok_or(ENOENT)?),
            EBUSY,
        )?;
        Ok(self.move_frame(from, to))
    }

    /// `UFFDIO_COPY` of the first page of `len`.
    pub fn copy_one(&mut self, from: usize, to: usize, len: usize) -> Result<(), i32> {
        unless(
            !self
                .flags_of(&(to..to + len))
                .is_some_and(|it| it.is_watched),
            ENOENT,
        )?;
        unless(self.frames.contains_key(&to), EEXIST)?;
        bytes_of(to).copy_from_slice(bytes_of(from));
        Ok(self.add_frame(to))
    }

    pub fn wake(&mut self, pages: Range<usize>) {
        self.faults.retain(|page, _| !pages.contains(page));
    }

    /// Leaves what a child of `fork` has.
    pub fn become_child(&mut self) {
        for page in std::mem::take(&mut self.frames).into_keys() {
            let flags = self.pages[&page];
            assert!(
                flags.dont_fork || flags.wipe_on_fork,
                "a child shares a frame"
            );
            bytes_of(page).fill(0);
        }
        self.pages.retain(|_, flags| !flags.dont_fork);
        for flags in self.pages.values_mut() {
            (flags.is_locked, flags.is_watched) = (false, false);
        }
        self.pinned.clear();
        self.faults.clear();
    }
}
