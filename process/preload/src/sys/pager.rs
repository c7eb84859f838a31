//! The pager's thread: its stack, its thread-local storage, its descriptors and its space.
//!
//! libc does not know of this thread. `pthread_create` would touch the program's heap, and in a
//! new child it would wait for locks that `fork` holds.

use std::ffi::{c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};

use memory_backend::space::{Program, Space};
use memory_backend::{ClearRange, PAGE_SIZE, Protection, SetupError};
use process::launch::PAGER_NAME;
use rustix::process::Pid;

use super::glibc::Layout;
use super::mapping::{Mapping, Stack, mark_as_ours};
use super::raw::{self, as_io, call, int, syscall, word};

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
pub(super) static PAGER_ID: AtomicU32 = AtomicU32::new(0);
/// On the heap, where a child of `fork` and the wiper find it.
static SPACE: AtomicPtr<Space> = AtomicPtr::new(null_mut());
static PLACE: OnceLock<Place> = OnceLock::new();

/// The pager's stack, the wiper's and the one for `fork`, and then the storage.
struct Place {
    start: usize,
    thread_pointer: usize,
    main: fn(Pager) -> !,
}

fn place() -> &'static Place {
    PLACE.get().expect("there is no pager without it")
}

pub(super) fn wiper_stack() -> Range<usize> {
    place().start + STACK..place().start + 2 * STACK
}

pub fn pager_id() -> Option<Pid> {
    Pid::from_raw(PAGER_ID.load(SeqCst).cast_signed())
}

/// This process has no pager.
pub struct Vacancy(());

impl Vacancy {
    /// Makes the place for pagers that run `main`, and a stack for `fork`. It copies the calling
    /// thread's storage, so it is the first thing that the second namespace does.
    pub fn first(
        Layout { below, above }: Layout,
        main: fn(Pager) -> !,
    ) -> io::Result<(Self, Stack)> {
        let before = STACKS * STACK + below.next_multiple_of(PAGE_SIZE);
        let start = Mapping::new(before + above).map_err(as_io)?.0.leak();
        let thread_pointer = start + before;
        // SAFETY: the mapping is ours and has room. The control block's first and third words
        // point to itself.
        unsafe {
            let ours = with_exposed_provenance::<u8>(raw::thread_pointer() - below);
            let theirs = with_exposed_provenance_mut(thread_pointer - below);
            ours.copy_to(theirs, below + above);
            let block = with_exposed_provenance_mut::<usize>(thread_pointer);
            block.write(thread_pointer);
            block.add(2).write(thread_pointer);
            for stack in 0..STACKS {
                syscall(libc::SYS_mprotect, [start + stack * STACK, PAGE_SIZE, 0]);
            }
            let wipe = [start, 2 * STACK, word(libc::MADV_WIPEONFORK)];
            syscall(libc::SYS_madvise, wipe);
        }
        mark_as_ours(start..thread_pointer + above);
        let place = Place {
            start,
            thread_pointer,
            main,
        };
        assert!(PLACE.set(place).is_ok());
        Ok((Self(()), Stack(start + STACKS * STACK)))
    }

    /// Forks, while the pager stands still. The parent gets the call's result as the error.
    pub fn by_fork() -> Result<Self, isize> {
        // SAFETY: this is `fork`.
        match unsafe { syscall(libc::SYS_clone, [word(libc::SIGCHLD)]) } {
            0 => Ok(Self(())),
            result => Err(result),
        }
    }

    /// Starts the pager's thread, with its own table of descriptors, so that the program cannot
    /// close the userfaultfd. It keeps a copy of the `device`, which is above stderr's number.
    pub fn spawn(self, device: Option<&OwnedFd>) -> bool {
        use libc::{CLONE_CHILD_CLEARTID, CLONE_PARENT_SETTID, CLONE_SETTLS};
        let thread = libc::CLONE_VM | libc::CLONE_THREAD | libc::CLONE_SIGHAND;
        let flags = thread | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
        let device = device.map_or(2, |device| word(device.as_raw_fd().max(2)));
        let [stack, device] = [place().start + STACK, device].map(with_exposed_provenance_mut);
        let (id, storage) = (PAGER_ID.as_ptr(), place().thread_pointer);
        // SAFETY: the stack and the storage are ready and unused, and the word lives for ever.
        unsafe { libc::clone(begin, stack, flags, device, id, storage, id) > 0 }
    }
}

extern "C" fn begin(device: *mut c_void) -> c_int {
    let device = device.addr();
    let has_stderr = call(libc::SYS_fcntl, [2, word(libc::F_GETFD)]) >= 0;
    // SAFETY: nothing owns any descriptor in this thread's new table.
    let pager = unsafe {
        syscall(libc::SYS_close_range, [0, 1]);
        // It fails if there is none in between.
        syscall(libc::SYS_close_range, [3, device - 1]);
        let rest = syscall(libc::SYS_close_range, [device + 1, u32::MAX as usize]);
        Pager {
            stderr: has_stderr.then(|| OwnedFd::from_raw_fd(2)),
            device: (device > 2).then(|| OwnedFd::from_raw_fd(int(device))),
            has_closed_the_rest: rest == 0,
            has_wiper: false,
            thread: PhantomData,
        }
    };
    // Keeps the stack from swap, and no file system busy. The space deals with a refusal to lock.
    let (stack, on_fault) = (place().start + PAGE_SIZE, libc::MLOCK_ONFAULT as usize);
    call(libc::SYS_mlock2, [stack, STACK - PAGE_SIZE, on_fault]);
    let _ = rustix::thread::set_name(PAGER_NAME);
    let _ = rustix::process::chdir(c"/");
    (place().main)(pager)
}

/// The calling thread is the pager's. It has these of the program's descriptors.
pub struct Pager {
    pub stderr: Option<OwnedFd>,
    pub device: Option<OwnedFd>,
    pub has_closed_the_rest: bool,
    pub(super) has_wiper: bool,
    thread: PhantomData<*const ()>,
}

impl Pager {
    /// A child of `fork` starts with its parent's.
    pub fn has_space(&self) -> bool {
        !SPACE.load(SeqCst).is_null()
    }

    pub fn make_space(
        &mut self,
        pages: ClearRange,
        protection: Protection,
    ) -> Result<(), SetupError> {
        // SAFETY: the hooks pass on only what the program asks for, and `start` spares this namespace.
        let mut space = Box::new(Space::new(unsafe { Program::new() }, pages)?);
        space.protect(protection)?;
        SPACE.store(Box::into_raw(space), SeqCst);
        Ok(())
    }

    /// Borrow it anew for each step, so that all of it is in memory when another thread forks.
    pub fn space(&mut self) -> &mut Space {
        // SAFETY: only this thread uses it while it lives. In a child, the one that had it is gone.
        unsafe { SPACE.load(SeqCst).as_mut() }.expect("it is made first")
    }
}

/// Wipes the space, and what a pager that was killed may have left on its stack.
///
/// # Safety
/// The pager's thread has ended.
pub(super) unsafe fn wipe_what_is_left() {
    let stack = with_exposed_provenance_mut(place().start + PAGE_SIZE);
    // SAFETY: the range is that stack, and `wipe` is made for the state that the pager left.
    unsafe {
        libc::explicit_bzero(stack, STACK - PAGE_SIZE);
        SPACE.load(SeqCst).as_mut().map(Space::wipe);
    }
}
