//! What the standard library and the eventfd's crate have no safe call for.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use vmm_sys_util::eventfd::EventFd;

pub(crate) fn borrow_event(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: `event` keeps its descriptor open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

/// Makes `command` inherit `fd`, and start with no signal blocked.
pub(crate) fn pass_on(command: &mut Command, fd: RawFd) {
    // SAFETY: the closure allocates nothing, and makes two system calls with valid arguments. A
    // `sigset_t` of zeros is empty.
    unsafe {
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            match libc::fcntl(fd, libc::F_SETFD, 0) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        });
    }
}
