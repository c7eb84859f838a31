//! The calls that a [`Space`](crate::space::Space) makes on a program's own mappings.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::time::Duration;

use super::check;
use super::mapping::Mapping;
use crate::PAGE_SIZE;

/// Leave to do what one likes with the address space of this process. Pages are numbered from
/// address zero.
#[derive(Clone, Copy)]
pub struct Program(());

impl Program {
    /// # Safety
    /// A [`Space`](crate::space::Space) that has this maps, unmaps and wipes whatever it is told to.
    /// It may be told only what the program has asked for, and never given memory that its own
    /// thread uses.
    pub unsafe fn new() -> Self {
        Self(())
    }

    pub(crate) fn page(self, page: usize) -> ManuallyDrop<Mapping> {
        self.at(page..page + 1)
    }

    pub(crate) fn at(self, pages: Range<usize>) -> ManuallyDrop<Mapping> {
        // SAFETY: the maker of `self` vouches for the range.
        unsafe { Mapping::foreign(pages) }
    }

    /// One of the calls that map or unmap memory. None of them reads or writes any.
    pub(crate) fn call(self, number: libc::c_long, arguments: [usize; 6]) -> io::Result<usize> {
        let [a, b, c, d, e, f] = arguments;
        // SAFETY: the maker of `self` vouches for the ranges.
        let result = check(unsafe { libc::syscall(number, a, b, c, d, e, f) })?;
        usize::try_from(result).map_err(io::Error::other)
    }

    /// A call that takes a range and one more argument.
    pub(crate) fn call_on(
        self,
        number: libc::c_long,
        pages: &Range<usize>,
        last: i32,
    ) -> io::Result<()> {
        let (start, len) = (pages.start * PAGE_SIZE, pages.len() * PAGE_SIZE);
        self.call(number, [start, len, word(last), 0, 0, 0])
            .map(drop)
    }

    /// `mmap`, with no file.
    pub(crate) fn map(self, [address, len, protection, flags]: [usize; 4]) -> io::Result<usize> {
        self.call(
            libc::SYS_mmap,
            [address, len, protection, flags, usize::MAX, 0],
        )
    }

    /// Maps private, anonymous memory at `pages`.
    pub(crate) fn map_at(self, pages: &Range<usize>, protection: i32, how: i32) -> io::Result<()> {
        let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | how);
        let (start, len) = (pages.start * PAGE_SIZE, pages.len() * PAGE_SIZE);
        self.map([start, len, word(protection), flags]).map(drop)
    }

    pub(crate) fn advise(self, pages: &Range<usize>, advice: i32) -> io::Result<()> {
        self.call_on(libc::SYS_madvise, pages, advice)
    }

    /// Whether the range has no hole.
    pub(crate) fn is_mapped(self, pages: &Range<usize>) -> bool {
        self.call_on(libc::SYS_msync, pages, libc::MS_ASYNC).is_ok()
    }

    /// Whether the range is one hole.
    pub(crate) fn is_unmapped(self, pages: &Range<usize>) -> bool {
        let mapped = self.map_at(pages, libc::PROT_NONE, libc::MAP_FIXED_NOREPLACE);
        mapped.is_ok() && self.call_on(libc::SYS_munmap, pages, 0).is_ok()
    }

    /// The parts of `pages` that fail `test`, which a hole must fail. They are found by halving.
    pub(crate) fn parts_failing(
        self,
        pages: Range<usize>,
        test: &impl Fn(&Range<usize>) -> bool,
    ) -> Vec<Range<usize>> {
        if pages.is_empty() || test(&pages) {
            return Vec::new();
        } else if pages.len() == 1 || self.is_unmapped(&pages) {
            return vec![pages];
        }
        let halves = halves(&pages).into_iter();
        halves
            .flat_map(|half| self.parts_failing(half, test))
            .collect()
    }

    /// Moves the frames of `pages`, whatever their protection, over the pages from `first` on.
    /// What they leave stays mapped, but no longer locked.
    pub(crate) fn detach(self, pages: &Range<usize>, first: usize) -> io::Result<()> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        let [from, len, to] = [pages.start, pages.len(), first].map(|pages| pages * PAGE_SIZE);
        self.call(libc::SYS_mremap, [from, len, len, word(flags), to, 0])
            .map(drop)
    }

    /// Also takes away any protection key.
    pub(crate) fn make_writable(self, pages: &Range<usize>) -> io::Result<()> {
        let writable = libc::PROT_READ | libc::PROT_WRITE;
        self.call_on(libc::SYS_pkey_mprotect, pages, writable)
            .or_else(|_| self.call_on(libc::SYS_mprotect, pages, writable))
    }

    /// Does what the kernel does when a thread ends: clears the word at `address`, if it has that
    /// thread's `id`, and wakes whoever waits for it. The page must be in Clear.
    pub(crate) fn clear_thread_id(self, address: usize, id: usize) {
        let page = self.page(address / PAGE_SIZE);
        let mut held = [0; 4];
        page.read(address % PAGE_SIZE, &mut held);
        if u32::from_ne_bytes(held) as usize == id {
            page.write(address % PAGE_SIZE, &[0; 4]);
            let _ = self.call(
                libc::SYS_futex,
                [address, word(libc::FUTEX_WAKE), 1, 0, 0, 0],
            );
        }
    }
}

/// A mapping of the pager's that nothing else reaches, so that its bytes can be lent.
pub(crate) struct Private(Mapping);

impl Private {
    pub(crate) fn for_plaintext(pages: usize) -> io::Result<Self> {
        Mapping::for_plaintext(pages).map(Self)
    }

    pub(crate) fn bytes(&mut self, pages: Range<usize>) -> &mut [u8] {
        // SAFETY: only `self` reaches the mapping, and it is borrowed mutably while the slice lives.
        unsafe { self.0.borrow(pages) }
    }
}

impl Deref for Private {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.0
    }
}

/// The numbers of a mapping's pages.
pub(crate) fn pages_of(mapping: &Mapping) -> Range<usize> {
    let first = mapping.as_ptr().expose_provenance() / PAGE_SIZE;
    first..first + mapping.all().len()
}

pub(crate) fn halves(pages: &Range<usize>) -> [Range<usize>; 2] {
    let middle = pages.start + pages.len() / 2;
    [pages.start..middle, middle..pages.end]
}

/// Flags, as a system call's argument.
pub(crate) const fn word(flags: i32) -> usize {
    flags.cast_unsigned() as usize
}

/// Whether this process has a thread with that id.
pub(crate) fn thread_lives(id: usize) -> bool {
    // SAFETY: signal 0 is not sent.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, 0) == 0 }
}

/// Waits until any of the `files` is readable, and says which are.
///
/// `poll` would do, but it fails once the program sets `RLIMIT_NOFILE` below the number of files.
pub(crate) fn wait_for<const N: usize>(
    files: [Option<BorrowedFd<'_>>; N],
    timeout: Duration,
) -> io::Result<[bool; N]> {
    let numbers = files.map(|file| file.map(|file| file.as_raw_fd().cast_unsigned() as usize));
    let count = numbers.iter().flatten().max().map_or(0, |last| last + 1);
    let mut set = vec![0u64; count.div_ceil(64)];
    numbers
        .iter()
        .flatten()
        .for_each(|number| set[number / 64] |= 1 << (number % 64));
    let mut timeout = libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: timeout.subsec_nanos().into(),
    };
    let (none, mask) = (null_mut::<u64>(), null::<u64>());
    // SAFETY: the set has `count` bits, and the call may write to it and to the timeout.
    let result = check(unsafe {
        libc::syscall(
            libc::SYS_pselect6,
            count,
            set.as_mut_ptr(),
            none,
            none,
            &raw mut timeout,
            mask,
        )
    });
    match result {
        Ok(_) => Ok(numbers.map(|number| number.is_some_and(|n| set[n / 64] >> (n % 64) & 1 != 0))),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok([false; N]),
        Err(error) => Err(error),
    }
}
