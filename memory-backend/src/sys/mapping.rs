//! An owned range of virtual memory.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use super::key_device::{forget_keys, hold_keys};
use super::{check, file, numa, own, scrub};
use crate::PAGE_SIZE;

/// Pages from `mmap`, unmapped on drop.
///
/// vCPUs and other threads may change the bytes at any time, so they are copied through raw
/// pointers, and borrowed only where the caller can show that it has them to itself.
pub(crate) struct Mapping {
    base: *mut u8,
    pages: usize,
    /// Whether the key module holds all of it.
    is_held: bool,
}

// SAFETY: the pointer is owned and never changes, and no safe method lends out the bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Private memory that takes no frames until it is touched.
    pub(crate) fn anonymous(pages: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        Self::map(pages, flags, -1)
    }

    /// Anonymous memory whose frames the kernel neither merges, dumps nor shares with a child.
    pub(crate) fn for_plaintext(pages: usize) -> io::Result<Self> {
        Self::anonymous(pages)?.fit_for_plaintext()
    }

    /// The same, as a view of `file`.
    pub(crate) fn shared_plaintext(file: &File, pages: usize) -> io::Result<Self> {
        Self::map(pages, libc::MAP_SHARED, file.as_raw_fd())?.fit_for_plaintext()
    }

    /// The same, in shared memory that is no file, so that no limit on the size of files applies.
    pub(crate) fn shared_anonymous(pages: usize) -> io::Result<Self> {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        Self::map(pages, flags, -1)?.fit_for_plaintext()
    }

    /// The frames of a shared mapping, at another address.
    pub(crate) fn second_view(&self) -> io::Result<Self> {
        // SAFETY: an old size of zero leaves this view as it is, and the kernel chooses where the
        // new one goes.
        let base = unsafe { libc::mremap(self.base.cast(), 0, self.len(), libc::MREMAP_MAYMOVE) };
        Self::mapped_at(base, self.pages)?.fit_for_plaintext()
    }

    /// No pages, at no address.
    pub(crate) fn empty() -> Self {
        Self {
            base: ptr::dangling_mut(),
            pages: 0,
            is_held: false,
        }
    }

    /// The `pages` of this process's address space, which something else has mapped.
    ///
    /// # Safety
    /// Their owner must have handed them over for whatever is done with the result.
    pub(super) unsafe fn foreign(pages: Range<usize>) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self {
            is_held: false,
            base: ptr::with_exposed_provenance_mut(pages.start * PAGE_SIZE),
            pages: pages.len(),
        })
    }

    /// Memory for keys that a child of `fork` shares, so that one wipe serves both.
    pub(crate) fn for_shared_secret(pages: usize) -> io::Result<Self> {
        let mapping = Self::secret(pages)
            .or_else(|_| Self::shared_anonymous(pages).map(Self::fit_for_keys))?;
        mapping.advise(mapping.all(), libc::MADV_DOFORK)?;
        Ok(mapping)
    }

    fn fit_for_plaintext(self) -> io::Result<Self> {
        self.prefer(libc::MADV_NOHUGEPAGE)?;
        self.prefer(libc::MADV_UNMERGEABLE)?;
        self.keep_to_this_process()
    }

    /// The safest memory that there is for keys. It has its frames already, so a wipe is quick.
    pub(crate) fn for_secret(pages: usize) -> io::Result<Self> {
        let mapping =
            Self::secret(pages).or_else(|_| Self::for_plaintext(pages).map(Self::fit_for_keys))?;
        mapping.zero(mapping.all());
        Ok(mapping)
    }

    /// Locks it, and has the module, if there is one, hold it. `memfd_secret` memory needs neither: the
    /// kernel itself neither moves that nor frees it unwiped.
    pub(super) fn fit_for_keys(mut self) -> Self {
        // A limit too low for this is too low for the memory, where it is reported.
        let _ = self.lock();
        self.is_held = self.populate(self.all()).is_ok() && hold_keys(self.addresses(self.all()));
        self
    }

    /// `memfd_secret` memory: locked, and absent from the kernel's own map of RAM.
    pub(crate) fn secret(pages: usize) -> io::Result<Self> {
        // SAFETY: the call takes only flags and returns a new descriptor.
        let file = unsafe { own(libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC)) }?;
        file::set_len(&file, (pages * PAGE_SIZE) as u64)?;
        Self::map(pages, libc::MAP_SHARED, file.as_raw_fd())?.keep_to_this_process()
    }

    fn map(pages: usize, flags: i32, fd: i32) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let len = pages * PAGE_SIZE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, fd, 0) };
        Self::mapped_at(base, pages)
    }

    /// Takes what `mmap` or `mremap` has just returned.
    fn mapped_at(base: *mut libc::c_void, pages: usize) -> io::Result<Self> {
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let base = base.cast();
        let is_held = false;
        Ok(Self {
            base,
            pages,
            is_held,
        })
    }

    fn keep_to_this_process(self) -> io::Result<Self> {
        self.advise(self.all(), libc::MADV_DONTDUMP)?;
        self.advise(self.all(), libc::MADV_DONTFORK)?;
        self.exempt_from_numa_balancing().map(|()| self)
    }

    /// Stops the kernel from copying the frames to another node. Where new frames come from stays
    /// as the operator chose.
    pub(crate) fn exempt_from_numa_balancing(&self) -> io::Result<()> {
        numa::give_own_policy(self.base.addr(), self.len())
    }

    /// Gives advice about a feature that the kernel may have been built without.
    pub(crate) fn prefer(&self, advice: i32) -> io::Result<()> {
        match self.advise(self.all(), advice) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result,
        }
    }

    pub(crate) fn advise(&self, pages: Range<usize>, advice: i32) -> io::Result<()> {
        let (start, len) = self.span(pages);
        // SAFETY: the range lies in this mapping.
        check(unsafe { libc::madvise(start.cast(), len, advice) }).map(drop)
    }

    /// Keeps the frames out of swap. The whole mapping counts against `RLIMIT_MEMLOCK`.
    pub(crate) fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        check(unsafe { libc::mlock2(self.base.cast(), self.len(), libc::MLOCK_ONFAULT) }).map(drop)
    }

    pub(crate) fn unlock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        check(unsafe { libc::munlock(self.base.cast(), self.len()) }).map(drop)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.base
    }

    pub(crate) fn len(&self) -> usize {
        self.pages * PAGE_SIZE
    }

    pub(crate) fn all(&self) -> Range<usize> {
        0..self.pages
    }

    /// The page that holds `address`, if this mapping has it.
    pub(crate) fn page_at(&self, address: usize) -> Option<usize> {
        let page = address.checked_sub(self.base.addr())? / PAGE_SIZE;
        (page < self.pages).then_some(page)
    }

    /// The address and byte length of `pages`.
    pub(super) fn span(&self, pages: Range<usize>) -> (*mut u8, usize) {
        let len = pages.len() * PAGE_SIZE;
        (self.at(pages.start * PAGE_SIZE, len), len)
    }

    pub(super) fn addresses(&self, pages: Range<usize>) -> Range<usize> {
        let (start, len) = self.span(pages);
        start.addr()..start.addr() + len
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len() && len <= self.len() - offset);
        self.base.wrapping_add(offset)
    }

    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: `at` checks the bounds, and `out` is valid for its length.
        unsafe { ptr::copy(self.at(offset, out.len()), out.as_mut_ptr(), out.len()) }
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        // SAFETY: `at` checks the bounds, and `data` is valid for its length.
        unsafe { ptr::copy(data.as_ptr(), self.at(offset, data.len()), data.len()) }
    }

    /// # Safety
    /// Nothing may change `pages` while the slice lives.
    pub(crate) unsafe fn view(&self, pages: Range<usize>) -> &[u8] {
        let (start, len) = self.span(pages);
        // SAFETY: `span` checks the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// # Safety
    /// Nothing else may use `pages` while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub(crate) unsafe fn borrow(&self, pages: Range<usize>) -> &mut [u8] {
        let (start, len) = self.span(pages);
        // SAFETY: `span` checks the bounds, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    /// Overwrites `pages` with zeros. DRAM keeps the old bytes until [`Self::flush`].
    pub(crate) fn zero(&self, pages: Range<usize>) {
        let (start, len) = self.span(pages);
        // SAFETY: `span` checks the bounds.
        unsafe { libc::explicit_bzero(start.cast(), len) }
    }

    /// Writes `pages` from the CPU's caches to DRAM.
    pub(crate) fn flush(&self, pages: Range<usize>) {
        let (start, len) = self.span(pages);
        // SAFETY: `span` checks the bounds.
        unsafe { scrub::flush(start, len) }
    }

    /// Overwrites `pages` with zeros, in DRAM too.
    pub(crate) fn wipe(&self, pages: Range<usize>) {
        self.zero(pages.clone());
        self.flush(pages);
    }

    /// Overwrites `len` bytes at `offset` with zeros, in DRAM too.
    pub(crate) fn wipe_bytes(&self, offset: usize, len: usize) {
        let start = self.at(offset, len);
        // SAFETY: `at` checks the bounds, and a flush reaches no page but those of the range.
        unsafe {
            libc::explicit_bzero(start.cast(), len);
            scrub::flush(start, len);
        }
    }

    /// Gives `pages` frames of zeros, if they have none.
    pub(crate) fn populate(&self, pages: Range<usize>) -> io::Result<()> {
        self.advise(pages, libc::MADV_POPULATE_WRITE)
    }

    /// Gives frames back to the kernel as they are: wipe them first if they held plaintext. A
    /// shared mapping only forgets them.
    pub(crate) fn release(&self, pages: Range<usize>) -> io::Result<()> {
        // The first is unknown before Linux 5.18, where no locked mapping is ever released.
        (self.advise(pages.clone(), libc::MADV_DONTNEED_LOCKED))
            .or_else(|_| self.advise(pages, libc::MADV_DONTNEED))
    }

    /// Whether `page` has a frame, by the kernel's account.
    pub(crate) fn is_present(&self, page: usize) -> io::Result<bool> {
        let (mut present, (start, len)) = (0, self.span(page..page + 1));
        // SAFETY: the page lies in this mapping, and `present` is the byte for it.
        check(unsafe { libc::mincore(start.cast(), len, &raw mut present) })?;
        Ok(present & 1 != 0)
    }

    pub(crate) fn count_present(&self) -> io::Result<usize> {
        let mut count = 0;
        self.for_each_present(|_| count += 1).map(|()| count)
    }

    /// Wipes each page that has a frame, where it is.
    pub(crate) fn wipe_present(&self) -> io::Result<()> {
        self.for_each_present(|page| self.wipe(page..page + 1))
    }

    /// Calls `visit` for each page that has a frame, by the kernel's account.
    pub(crate) fn for_each_present(&self, mut visit: impl FnMut(usize)) -> io::Result<()> {
        let mut present = [0u8; 4096];
        for first in self.all().step_by(present.len()) {
            let pages = first..self.pages.min(first + present.len());
            let (start, len) = self.span(pages.clone());
            // SAFETY: the range lies in this mapping, and `present` has a byte for each page.
            check(unsafe { libc::mincore(start.cast(), len, present.as_mut_ptr()) })?;
            pages
                .filter(|page| present[page - first] & 1 != 0)
                .for_each(&mut visit);
        }
        Ok(())
    }
}

/// Whether this process may lock as much memory as it likes.
pub fn can_lock_any_size() -> bool {
    let memlock = rustix::process::getrlimit(rustix::process::Resource::Memlock);
    // Only `CAP_IPC_LOCK` can lock more than the limit.
    memlock.current.is_none_or(|limit| {
        let over = usize::try_from(limit).unwrap_or(usize::MAX) / PAGE_SIZE + 1;
        Mapping::anonymous(over).is_ok_and(|mapping| mapping.lock().is_ok())
    })
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_held {
            forget_keys(self.base.addr());
        }
        // SAFETY: the range is this mapping, and no borrow outlives it.
        unsafe { libc::munmap(self.base.cast(), self.len()) };
    }
}
