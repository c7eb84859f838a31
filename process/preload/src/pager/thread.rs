//! Stacks and thread-local storage for tasks that libc does not know of.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU32;

use process::launch::PAGER_NAME;

use crate::objects::Libc;
use crate::sys::{self, PAGE_SIZE, word};

/// Each stack, with a guard page at its bottom.
const STACK: usize = 256 << 10;
const STACKS: usize = 3;

// The loader's own `__tls_get_addr` walks its tables, which are paged. This one is private to the
// library, and the reference to the marker puts the library's storage at a fixed offset.
std::arch::global_asm!(
    ".pushsection .tbss.cryptvmm_marker, \"awT\", @nobits",
    "cryptvmm_marker: .zero 1",
    ".popsection",
    ".pushsection .text.__tls_get_addr, \"ax\", @progbits",
    ".globl __tls_get_addr",
    ".hidden __tls_get_addr",
    ".type __tls_get_addr, @function",
    "__tls_get_addr:",
    "movq %fs:0, %rax",
    "addq cryptvmm_marker@gottpoff(%rip), %rax",
    "subq $cryptvmm_marker@dtpoff, %rax",
    "addq 8(%rdi), %rax",
    "ret",
    ".popsection",
    options(att_syntax),
);

/// Nonzero while the pager's thread lives. The kernel clears it.
pub static PAGER_ID: AtomicU32 = AtomicU32::new(0);

/// The bytes of a thread's storage that lie below and above its thread pointer.
#[derive(Clone, Copy)]
pub struct Layout {
    below: usize,
    above: usize,
}

impl Layout {
    pub fn of(libc: Libc) -> Result<Self, String> {
        type Info = unsafe extern "C" fn(&mut usize, &mut usize);
        let (info, above) = (
            libc.symbol(c"_dl_get_tls_static_info")?,
            libc.symbol(c"_thread_db_sizeof_pthread")?,
        );
        let (mut size, mut alignment) = (0, 0);
        // SAFETY: these are their types, which sanitizers and debuggers also rely on.
        let above = unsafe {
            std::mem::transmute::<*mut c_void, Info>(info)(&mut size, &mut alignment);
            above.cast::<u32>().read() as usize
        };
        Ok(Self {
            below: size - above,
            above,
        })
    }
}

/// The pager's stack, the wiper's and the one for `fork`, and then the storage.
pub struct Place {
    start: usize,
    thread_pointer: usize,
}

impl Place {
    /// # Safety
    /// The layout is this process's, and the second namespace has not used its storage yet.
    pub unsafe fn new(Layout { below, above }: Layout) -> io::Result<Self> {
        let before = STACKS * STACK + below.next_multiple_of(PAGE_SIZE);
        let start = sys::map(before + above);
        if sys::is_error(start) {
            return Err(io::Error::from_raw_os_error(-sys::int(start)));
        }
        let start = start.cast_unsigned();
        let thread_pointer = start + before;
        // SAFETY: the mapping is ours and has room. The control block's first and third words
        // point to itself.
        unsafe {
            let ours = with_exposed_provenance::<u8>(sys::thread_pointer() - below);
            ours.copy_to(
                with_exposed_provenance_mut(thread_pointer - below),
                below + above,
            );
            let block = with_exposed_provenance_mut::<usize>(thread_pointer);
            block.write(thread_pointer);
            block.add(2).write(thread_pointer);
            for stack in 0..STACKS {
                sys::call(libc::SYS_mprotect, [start + stack * STACK, PAGE_SIZE, 0]);
            }
            let wipe = [start, 2 * STACK, word(libc::MADV_WIPEONFORK)];
            sys::call(libc::SYS_madvise, wipe);
        }
        sys::mark_as_ours(start..thread_pointer + above);
        Ok(Self {
            start,
            thread_pointer,
        })
    }

    pub fn wiper_stack(&self) -> Range<usize> {
        self.start + STACK..self.start + 2 * STACK
    }

    pub fn fork_stack(&self) -> usize {
        self.start + 3 * STACK
    }

    /// Starts the pager's thread, with copies of the descriptors and the folders.
    ///
    /// # Safety
    /// No other thread runs in this place.
    pub unsafe fn spawn(&self, main: extern "C" fn(*mut c_void) -> c_int) -> bool {
        use libc::{CLONE_CHILD_CLEARTID, CLONE_PARENT_SETTID, CLONE_SETTLS};
        let thread = libc::CLONE_VM | libc::CLONE_THREAD | libc::CLONE_SIGHAND;
        let flags = thread | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
        let (stack, id) = (
            with_exposed_provenance_mut(self.start + STACK),
            PAGER_ID.as_ptr(),
        );
        // SAFETY: the stack and the storage are ready, and the word lives for ever.
        unsafe { libc::clone(main, stack, flags, null_mut(), id, self.thread_pointer, id) > 0 }
    }

    /// On the pager's thread: keeps its stack from swap, and no file system busy.
    pub fn settle_in(&self) {
        let (stack, on_fault) = (self.start + PAGE_SIZE, libc::MLOCK_ONFAULT as usize);
        // SAFETY: the range is the stack, and the strings are valid. A refusal to lock is dealt
        // with by the space.
        unsafe {
            sys::call(libc::SYS_mlock2, [stack, STACK - PAGE_SIZE, on_fault]);
            libc::prctl(libc::PR_SET_NAME, PAGER_NAME.as_ptr());
            libc::chdir(c"/".as_ptr());
        }
    }

    /// Overwrites what a pager that was killed may have left on its stack.
    ///
    /// # Safety
    /// The pager's thread has ended.
    pub unsafe fn wipe_pager_stack(&self) {
        let stack = with_exposed_provenance_mut(self.start + PAGE_SIZE);
        // SAFETY: the range is that stack.
        unsafe { libc::explicit_bzero(stack, STACK - PAGE_SIZE) }
    }
}
