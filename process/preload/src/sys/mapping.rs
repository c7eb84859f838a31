//! Memory that is not paged: mappings of our own, and those that the program is about to get.

use std::arch::asm;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_backend::PAGE_SIZE;
use memory_backend::space::{OWN_MARKS, Space};

use super::raw::{address, call, is_error, syscall, syscall_as_program, word};

/// New addresses that nothing else knows of. Dropping them unmaps them.
pub(super) struct Fresh(pub Range<usize>);

impl Fresh {
    /// Takes the `result` of a call that has mapped `len` bytes, in pages of size `unit`.
    pub fn of(result: isize, len: usize, unit: usize) -> Result<Self, isize> {
        if is_error(result) {
            return Err(result);
        }
        let start = result.cast_unsigned();
        Ok(Self(start..start + len.next_multiple_of(unit)))
    }

    pub fn leak(self) -> usize {
        std::mem::ManuallyDrop::new(self).0.start
    }
}

impl Drop for Fresh {
    fn drop(&mut self) {
        // SAFETY: nothing else knows of it.
        unsafe { syscall(libc::SYS_munmap, [self.0.start, self.0.len()]) };
    }
}

/// Private bytes, which start as zeros.
pub struct Mapping(pub(super) Fresh);

impl Mapping {
    /// The error is negated.
    pub fn new(len: usize) -> Result<Self, isize> {
        let access = word(libc::PROT_READ | libc::PROT_WRITE);
        let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { syscall(libc::SYS_mmap, [0, len, access, flags, usize::MAX, 0]) };
        Fresh::of(start, len, 1).map(Self)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let Self(Fresh(range)) = self;
        // SAFETY: the mapping is this value's alone.
        unsafe {
            std::slice::from_raw_parts_mut(with_exposed_provenance_mut(range.start), range.len())
        }
    }

    /// `vmsplice` of the first `len` bytes, as a call of the program's. The pipe keeps the frames
    /// that it has taken, and the other bytes are wiped.
    pub fn splice(mut self, pipe: usize, len: usize, flags: usize) -> isize {
        let bytes = &mut self.bytes()[..len];
        let part = [address(&raw mut *bytes), len];
        // SAFETY: the kernel touches only these bytes, which are ours.
        unsafe {
            let result = syscall_as_program(libc::SYS_vmsplice, [pipe, address(&part), 1, flags]);
            let left = &mut bytes[usize::try_from(result).unwrap_or(0)..];
            libc::explicit_bzero(left.as_mut_ptr().cast(), left.len());
            result
        }
    }
}

/// Moves a `value` with no pointers to a page that is shared with the processes of later `fork`s.
pub fn share<T: Sync>(value: T) -> Option<&'static T> {
    const { assert!(size_of::<T>() <= PAGE_SIZE && !std::mem::needs_drop::<T>()) };
    // It can be read all the same. This access tells it from the program's shared memory.
    let (access, flags) = (libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the address. The page has room, and is never unmapped.
    unsafe {
        let page = libc::mmap(null_mut(), PAGE_SIZE, access, flags, -1, 0);
        (page != libc::MAP_FAILED).then(|| {
            page.cast::<T>().write(value);
            &*page.cast::<T>()
        })
    }
}

/// Tells the server that a mapping is the pager's, and holds nothing of the program's.
pub(super) fn mark_as_ours(pages: Range<usize>) {
    for advice in OWN_MARKS {
        call(libc::SYS_madvise, [pages.start, pages.len(), word(advice)]);
    }
}

/// The page whose fault tells the pager of a request.
#[derive(Default)]
pub struct RequestPage(AtomicUsize);

impl RequestPage {
    pub fn set(&self, space: &Space) {
        self.0.store(space.request_page(), SeqCst);
    }

    /// Returns once the pager has heard, or with false if the page cannot be dropped.
    pub fn touch(&self) -> bool {
        let page = self.0.load(SeqCst);
        let drop_it = [page, PAGE_SIZE, word(libc::MADV_DONTNEED_LOCKED)];
        // SAFETY: the page is for this alone, and is mapped if the call succeeds.
        unsafe {
            let is_dropped = syscall(libc::SYS_madvise, drop_it) == 0;
            if is_dropped {
                asm!("cmp byte ptr [{}], 0", in(reg) page, options(nostack));
            }
            is_dropped
        }
    }
}

/// A spare stack with a guard page, known by its top.
pub struct Stack(pub(super) usize);

impl Stack {
    pub(super) fn run(&mut self, function: extern "C" fn() -> isize) -> isize {
        let result;
        // SAFETY: the stack is aligned and ours alone. The function keeps r12, as the ABI demands.
        unsafe {
            asm!(
                "mov r12, rsp",
                "mov rsp, rdi",
                "call rsi",
                "mov rsp, r12",
                in("rdi") self.0, in("rsi") function,
                out("r12") _, lateout("rax") result,
                clobber_abi("C"),
            );
        }
        result
    }
}
