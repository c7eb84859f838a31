//! The one way in for the system calls that we watch, from libc's wrappers and from `syscall`.

use super::context::exit;
use super::shared::{self, growth};
use super::{exec, lending, limits, memory, seccomp, threads, wait};
use crate::sys::{Call, int};

/// Makes the program's system call.
pub fn dispatch(call: Call) -> isize {
    let [a, b, c, ..] = call.arguments();
    let answer = match call.number() {
        libc::SYS_execve | libc::SYS_execveat => Some(exec::run(&call)),
        libc::SYS_exit_group => exit(int(a)),
        libc::SYS_exit => {
            threads::before_raw_exit(int(a));
            None
        }
        libc::SYS_prlimit64 | libc::SYS_setrlimit | libc::SYS_getrlimit => limits::change(&call),
        libc::SYS_seccomp => seccomp::seccomp(&call, int(a), int(b), c),
        libc::SYS_prctl if int(a) == libc::PR_SET_SECCOMP => seccomp::prctl(&call, b, c),
        libc::SYS_wait4 | libc::SYS_waitid => return wait::avoiding_wipers(call),
        libc::SYS_vmsplice => lending::vmsplice(&call),
        libc::SYS_setsockopt => lending::refuse_option(int(b), int(c)),
        libc::SYS_shmget => shared::get_segment(a, b, c),
        libc::SYS_memfd_create => {
            growth::watch_writes();
            None
        }
        libc::SYS_write
        | libc::SYS_pwrite64
        | libc::SYS_writev
        | libc::SYS_pwritev
        | libc::SYS_pwritev2
        | libc::SYS_sendfile
        | libc::SYS_splice
        | libc::SYS_copy_file_range
        | libc::SYS_ftruncate
        | libc::SYS_fallocate => return growth::guard(call),
        _ => memory::change(&call),
    };
    answer.unwrap_or_else(|| call.pass())
}
