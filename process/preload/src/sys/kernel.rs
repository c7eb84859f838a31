//! Single system calls that rustix lacks, or would make through libc.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;

use rustix::thread::futex;

use super::raw::{address, call, syscall, word};

pub fn process_id() -> usize {
    call(libc::SYS_getpid, []).cast_unsigned()
}

pub fn exit(status: c_int) -> ! {
    loop {
        call(libc::SYS_exit_group, [word(status)]);
    }
}

/// Sleeps, perhaps not for long, if `word` still holds `value`. It is not a private futex, since
/// the kernel's wake-up at a thread's end is not.
pub fn wait(word: &AtomicU32, value: u32) {
    let _ = futex::wait(word, futex::Flags::empty(), value, None);
}

pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), 1);
}

/// Sets the calling thread's signal mask, libc's own signals included, and returns the old one.
pub fn mask_signals(mask: u64) -> u64 {
    let (how, mut old) = (word(libc::SIG_SETMASK), 0u64);
    let arguments = [how, address(&mask), address(&raw mut old), 8];
    // SAFETY: both sets are valid, and of the size that is given.
    unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// Lends `work` a descriptor that no Rust value owns, such as one of the program's.
pub fn look_at<T>(descriptor: c_int, work: impl FnOnce(BorrowedFd<'_>) -> Option<T>) -> Option<T> {
    // SAFETY: it can be neither kept nor closed, and the calls on it fail if it is not open.
    work((descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) })?)
}

/// Dropping it would call libc, which reads the thread's paged control block.
pub fn close(file: OwnedFd) {
    // SAFETY: the descriptor is ours.
    unsafe { syscall(libc::SYS_close, [word(file.into_raw_fd())]) };
}

/// Makes a userfaultfd, and closes it. Returns the number that it had, or the negated error.
pub fn try_userfaultfd() -> isize {
    // SAFETY: the calls take only numbers, and the descriptor is ours.
    unsafe {
        let made = syscall(libc::SYS_userfaultfd, [word(libc::O_CLOEXEC)]);
        syscall(libc::SYS_close, [made.cast_unsigned()]);
        made
    }
}

/// The size of the System V segment with this `id`, if there is one.
pub fn segment_bytes(id: c_int) -> Option<usize> {
    // SAFETY: zeros are a valid description, and the call fills it in.
    unsafe {
        let mut about: libc::shmid_ds = std::mem::zeroed();
        let arguments = [word(id), word(libc::IPC_STAT), address(&raw mut about)];
        (syscall(libc::SYS_shmctl, arguments) == 0).then_some(about.shm_segsz)
    }
}

/// The soft limit of a `process`, or with 0 that of this one.
pub fn soft_limit(process: c_int, resource: rustix::process::Resource) -> Option<u64> {
    let mut limit = [0u64; 2];
    let arguments = [word(process), resource as usize, 0, address(&raw mut limit)];
    // SAFETY: the call writes two such numbers.
    (unsafe { syscall(libc::SYS_prlimit64, arguments) } == 0).then_some(limit[0])
}
