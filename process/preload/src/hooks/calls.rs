//! The one way in for the system calls that we watch, from libc's wrappers and from `syscall`.

use std::ffi::{CStr, c_long, c_void};

use super::shared::{self, growth};
use super::{exec, fork, lending, limits, memory, seccomp, threads, wait};
use crate::sys::{self, as_libc, int, word};

/// Makes the program's system call `number`, and returns as libc does.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> isize {
    let [a, b, c, d, e, _] = arguments;
    let number_in = |argument: usize| int(argument.cast_signed());
    // SAFETY: the program vouches for its call.
    let answer = unsafe {
        match number {
            libc::SYS_execve => Some(exec::run(libc::AT_FDCWD, a, b, c, 0)),
            libc::SYS_execveat => Some(exec::run(number_in(a), b, c, d, number_in(e))),
            libc::SYS_exit_group => fork::exit(number_in(a)),
            libc::SYS_exit => {
                threads::before_raw_exit(number_in(a));
                None
            }
            libc::SYS_prlimit64 => limits::change(number_in(a), b, c, d),
            libc::SYS_setrlimit => limits::change(0, a, b, 0),
            libc::SYS_getrlimit => limits::change(0, a, 0, b),
            libc::SYS_seccomp => seccomp::seccomp(number_in(a), number_in(b), c),
            libc::SYS_prctl if number_in(a) == libc::PR_SET_SECCOMP => seccomp::prctl(b, c),
            libc::SYS_wait4 => {
                let options = word(wait::options(number_in(a) == -1, number_in(c)));
                Some(sys::pass(number, [a, b, options, d, 0, 0]))
            }
            libc::SYS_waitid => {
                let options = word(wait::options(number_in(a) == 0, number_in(d)));
                Some(sys::pass(number, [a, b, c, options, e, 0]))
            }
            libc::SYS_vmsplice => lending::vmsplice(arguments),
            libc::SYS_setsockopt => lending::refuse_option(b, c),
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
            | libc::SYS_fallocate => {
                let result = growth::guard(number, arguments, || sys::pass(number, arguments));
                Some(result.unwrap_or_else(|refusal| refusal))
            }
            _ => memory::change(number, arguments),
        }
    };
    // SAFETY: as above.
    as_libc(answer.unwrap_or_else(|| unsafe { sys::pass(number, arguments) }))
}

/// Defines hooks whose arguments are those of a system call, and lists them. The kernel ignores the
/// high half of one that is an `int`.
macro_rules! system_calls {
    ($($name:literal($($argument:ident),*) = $number:ident($($given:expr),*);)*) => {
        pub fn hooks() -> impl Iterator<Item = (&'static CStr, *const c_void)> {
            [$({
                unsafe extern "C" fn hook($($argument: usize),*) -> isize {
                    let given: &[usize] = &[$($given),*];
                    let all = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
                    // SAFETY: the program vouches for its call.
                    unsafe { dispatch(libc::$number, all) }
                }
                ($name, hook as *const c_void)
            }),*].into_iter()
        }
    };
}

/// An `int`, for a call whose own argument is wider.
fn widened(argument: usize) -> usize {
    word(int(argument.cast_signed()))
}

system_calls! {
    c"mmap"(at, len, access, flags, file, offset) =
        SYS_mmap(at, len, widened(access), widened(flags), widened(file), offset);
    c"munmap"(at, len) = SYS_munmap(at, len);
    c"madvise"(at, len, advice) = SYS_madvise(at, len, advice);
    c"mprotect"(at, len, access) = SYS_mprotect(at, len, widened(access));
    c"mseal"(at, len, flags) = SYS_mseal(at, len, flags);
    c"mlock"(at, len) = SYS_mlock(at, len);
    c"mlock2"(at, len, flags) = SYS_mlock2(at, len, flags);
    c"munlock"(at, len) = SYS_munlock(at, len);
    c"mlockall"(flags) = SYS_mlockall(widened(flags));
    c"munlockall"() = SYS_munlockall();
    c"shmat"(id, at, flags) = SYS_shmat(id, at, flags);
    c"shmget"(key, len, flags) = SYS_shmget(key, len, flags);
    c"memfd_create"(name, flags) = SYS_memfd_create(name, flags);
    c"vmsplice"(pipe, parts, count, flags) = SYS_vmsplice(pipe, parts, count, flags);
    c"setsockopt"(socket, level, option, value, len) = SYS_setsockopt(socket, level, option, value, len);
    c"execve"(path, arguments, variables) = SYS_execve(path, arguments, variables);
    c"execveat"(folder, path, arguments, variables, flags) =
        SYS_execveat(folder, path, arguments, variables, flags);
    c"getrlimit"(resource, old) = SYS_prlimit64(0, resource, 0, old);
    c"setrlimit"(resource, new) = SYS_prlimit64(0, resource, new, 0);
    c"prlimit"(process, resource, new, old) = SYS_prlimit64(process, resource, new, old);
    c"prctl"(option, b, c, d, e) = SYS_prctl(option, b, c, d, e);
}

/// As libc's does, it reads six arguments however many were passed.
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(number, [a, b, c, d, e, f]) }
}
