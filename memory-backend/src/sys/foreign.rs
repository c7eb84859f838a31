//! The calls that a [`Space`](crate::space::Space) makes on a program's own mappings.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;

use super::check;
use super::mapping::Mapping;
use crate::PAGE_SIZE;

/// Leave to do what one likes with the address space of this process.
#[derive(Clone, Copy)]
pub(crate) struct Program(());

impl Program {
    /// # Safety
    /// It may be used only on ranges that the program has handed over, or as the program asks.
    pub(crate) unsafe fn new() -> Self {
        Self(())
    }

    /// A view of `pages`, which are numbered from address zero.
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

    /// Moves the frame of a `page`, whatever its protection, to the writable `place`.
    pub(crate) fn detach(self, page: usize, place: &Mapping) -> io::Result<()> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        let (from, to) = (page * PAGE_SIZE, place.as_ptr().addr());
        self.call(
            libc::SYS_mremap,
            [from, PAGE_SIZE, PAGE_SIZE, word(flags), to, 0],
        )?;
        self.make_writable(place)
    }

    /// Also takes away any protection key.
    pub(crate) fn make_writable(self, place: &Mapping) -> io::Result<()> {
        let writable = word(libc::PROT_READ | libc::PROT_WRITE);
        let arguments = [place.as_ptr().addr(), place.len(), writable, 0, 0, 0];
        (self.call(libc::SYS_pkey_mprotect, arguments))
            .or_else(|_| self.call(libc::SYS_mprotect, arguments))
            .map(drop)
    }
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
