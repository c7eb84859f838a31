//! Sees to it that the next program is protected too, or does not run.
//!
//! This may be a child of `vfork` on a small stack, so it never uses the heap.

use std::ffi::{CStr, OsStr, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use process::launch::{self, Refusal};
use rustix::fs::{Access, AtFlags, CWD, access, statat};
use rustix::io::Errno;

use super::context::{complain, context};
use super::environment::with_ours;
use crate::sys::{self, Call, failure, int, word};

/// With this the loader only lists the libraries, as for `ldd`.
const ONLY_LISTS: &[u8] = b"LD_TRACE_LOADED_OBJECTS=";

/// Why the next program would run unprotected.
#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error(transparent)]
    Program(Refusal),
    #[error("our library is out of this process's reach")]
    NoLibrary,
    #[error(
        "this process has lost access to userfaultfd, by changing its user, its root or its \
         seccomp filter. Leave it /dev/userfaultfd"
    )]
    NoUserfaultfd,
}

/// `execve` or `execveat`.
pub fn run(call: &Call) -> isize {
    let (first, folder, flags) = match (call.number(), call.arguments()) {
        (libc::SYS_execveat, [folder, .., flags, _]) => (1, int(folder), int(flags)),
        _ => (0, libc::AT_FDCWD, 0),
    };
    let [path, arguments] = [first, first + 1].map(|nth| call.arguments()[nth]);
    let (name, given) = (call.string(first), call.strings(first + 2));
    let Some(name) = name.filter(|_| given.clone().all(|entry| entry.is_some())) else {
        return failure(libc::EFAULT);
    };
    let given = given.flatten();
    let only_lists = given
        .clone()
        .any(|entry| entry.to_bytes().starts_with(ONLY_LISTS));
    let mut words = call.strings(first + 1).map_while(|word| word).skip(1);
    let found = match folder {
        ..0 => obstacle(CWD, name, flags, &mut words),
        _ => sys::look_at(folder, |folder| obstacle(folder, name, flags, &mut words)),
    };
    let with_library = match found {
        None => !only_lists,
        Some(obstacle) if context().settings.allow_unprotected => {
            matches!(obstacle, Obstacle::Program(refusal) if refusal.can_keep_the_library())
        }
        Some(obstacle) => {
            let name = OsStr::from_bytes(name.to_bytes());
            complain(launch::will_not_run(name, obstacle));
            return failure(libc::EPERM);
        }
    };
    with_ours(given, with_library, |variables| {
        // A filter of the program's may know only the older call.
        match (folder, flags) {
            (libc::AT_FDCWD, 0) => sys::pass(libc::SYS_execve, [path, arguments, variables]),
            _ => sys::pass(
                libc::SYS_execveat,
                [word(folder), path, arguments, variables, word(flags)],
            ),
        }
    })
}

/// What the kernel will refuse anyway has none, so that the error is the usual one.
fn obstacle(
    folder: BorrowedFd<'_>,
    path: &CStr,
    flags: c_int,
    arguments: &mut dyn Iterator<Item = &CStr>,
) -> Option<Obstacle> {
    let is_missing = match path.is_empty() {
        true => flags & libc::AT_EMPTY_PATH == 0,
        false => statat(folder, path, AtFlags::empty()).err() == Some(Errno::NOENT),
    };
    if is_missing {
        None
    } else if let Err(refusal) = launch::check_command(folder, path, arguments) {
        Some(Obstacle::Program(refusal))
    } else if access(context().library, Access::READ_OK).is_err() {
        Some(Obstacle::NoLibrary)
    } else {
        (!will_have_userfaultfd()).then_some(Obstacle::NoUserfaultfd)
    }
}

fn will_have_userfaultfd() -> bool {
    let made = sys::try_userfaultfd();
    // Descriptors that are closed by the `exec` may make room.
    made >= 0
        || made == failure(libc::EMFILE)
        || access(c"/dev/userfaultfd", Access::READ_OK | Access::WRITE_OK).is_ok()
}
