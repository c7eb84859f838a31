//! Sees to it that the next program is protected too, or does not run.
//!
//! This may be a child of `vfork` on a small stack, so it never uses the heap.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, with_exposed_provenance_mut};
use std::slice;

use process::launch;

use super::{close, context};
use crate::sys::{self, address, as_libc, word};

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// The words of stack for a new environment. A larger one gets a mapping.
const ON_STACK: usize = 512;

type Strings = *const *const c_char;

/// What this process was started with.
pub struct Settings {
    library: &'static CStr,
    /// Ours, as `NAME=value`.
    variables: Vec<CString>,
    link: Option<libc::sockaddr_un>,
}

impl Settings {
    pub fn new(library: &'static CStr, pages: &str) -> Self {
        let path = std::env::var_os(launch::LINK);
        let path = path.as_deref().map(OsStrExt::as_bytes);
        let entry =
            |name: &str, value: &[u8]| CString::new([name.as_bytes(), b"=", value].concat()).ok();
        let variables = [
            entry(launch::PAGES, pages.as_bytes()),
            path.and_then(|path| entry(launch::LINK, path)),
        ];
        let link = path.map(|path| libc::sockaddr_un {
            sun_family: libc::sa_family_t::try_from(libc::AF_UNIX).unwrap_or_default(),
            sun_path: std::array::from_fn(|at| path.get(at).map_or(0, |byte| byte.cast_signed())),
        });
        Self {
            library,
            variables: variables.into_iter().flatten().collect(),
            link,
        }
    }

    /// A connection to the API's server for a new pager, or -1.
    pub fn connect(&self) -> c_int {
        let Some(link) = &self.link else {
            return -1;
        };
        let kind = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the address is valid, and of the size that is given.
        unsafe {
            let socket = sys::int(sys::call(
                libc::SYS_socket,
                [word(libc::AF_UNIX), word(kind)],
            ));
            if sys::call(
                libc::SYS_connect,
                [word(socket), address(link), size_of_val(link)],
            ) == 0
            {
                return socket;
            }
            close(socket);
        }
        -1
    }
}

pub unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: Strings,
    variables: Strings,
) -> isize {
    // SAFETY: the program vouches for its call.
    as_libc(unsafe { run(libc::AT_FDCWD, path, arguments, variables, 0) })
}

pub unsafe extern "C" fn execveat(
    folder: c_int,
    path: *const c_char,
    arguments: Strings,
    variables: Strings,
    flags: c_int,
) -> isize {
    // SAFETY: the program vouches for its call.
    as_libc(unsafe { run(folder, path, arguments, variables, flags) })
}

pub unsafe extern "C" fn fexecve(file: c_int, arguments: Strings, variables: Strings) -> isize {
    // SAFETY: the program vouches for its call.
    as_libc(unsafe {
        run(
            file,
            c"".as_ptr(),
            arguments,
            variables,
            libc::AT_EMPTY_PATH,
        )
    })
}

/// `execveat`, as a system call.
pub unsafe fn run(
    folder: c_int,
    path: *const c_char,
    arguments: Strings,
    variables: Strings,
    flags: c_int,
) -> isize {
    let settings = &context().settings;
    // SAFETY: the program vouches for its call, and the words are for `complete` alone.
    unsafe {
        if !path.is_null() && !may_run(folder, CStr::from_ptr(path), flags, settings.library) {
            return -(libc::EPERM as isize);
        }
        let count = (0..)
            .take_while(|&nth| !variables.is_null() && !variables.add(nth).read().is_null())
            .count();
        let given = (0..count).map(|nth| CStr::from_ptr(variables.add(nth).read()));
        let preloads = given
            .clone()
            .filter_map(|entry| entry.to_bytes().strip_prefix(PRELOAD))
            .next_back();
        let line =
            PRELOAD.len() + settings.library.count_bytes() + preloads.map_or(0, <[u8]>::len) + 2;
        let pointers = count + settings.variables.len() + 2;
        let needed = pointers + line.div_ceil(8);

        let mut on_stack = [null::<c_char>(); ON_STACK];
        let mapped = if needed > ON_STACK {
            sys::map(8 * needed)
        } else {
            0
        };
        let room = match mapped {
            0 => on_stack.as_mut_ptr(),
            _ if sys::is_error(mapped) => return mapped,
            _ => with_exposed_provenance_mut(mapped.cast_unsigned()),
        };
        let line = slice::from_raw_parts_mut(room.add(pointers).cast(), line);
        complete(
            given,
            preloads,
            slice::from_raw_parts_mut(room, pointers),
            line,
        );
        let [path, arguments, variables] = [address(path), address(arguments), address(room)];
        // A filter of the program's may know only the older call.
        let result = match (folder, flags) {
            (libc::AT_FDCWD, 0) => sys::call(libc::SYS_execve, [path, arguments, variables]),
            _ => sys::call(
                libc::SYS_execveat,
                [word(folder), path, arguments, variables, word(flags)],
            ),
        };
        if mapped != 0 {
            sys::call(libc::SYS_munmap, [mapped.cast_unsigned(), 8 * needed]);
        }
        result
    }
}

fn may_run(folder: c_int, path: &CStr, flags: c_int, library: &CStr) -> bool {
    if path.is_empty() && flags & libc::AT_EMPTY_PATH == 0 {
        return true;
    }
    let folder = if folder < 0 { libc::AT_FDCWD } else { folder };
    let refuse = |cause: &dyn std::fmt::Display| {
        let name = std::ffi::OsStr::from_bytes(path.to_bytes()).display();
        sys::complain(2, format_args!("will not run {name} unprotected: {cause}"));
        false
    };
    // SAFETY: the descriptor is only read, and the call fails if it is not open.
    if let Err(refusal) = launch::check(unsafe { BorrowedFd::borrow_raw(folder) }, path) {
        return refuse(&refusal);
    }
    // SAFETY: the path is valid.
    let is_in_reach =
        unsafe { sys::call(libc::SYS_access, [address(library), word(libc::R_OK)]) } == 0;
    is_in_reach || refuse(&"our library is out of this process's reach")
}

/// Fills `pointers`, which are null, with the `given` variables and those of ours that they lack.
fn complete<'a>(
    given: impl Iterator<Item = &'a CStr> + Clone,
    preloads: Option<&[u8]>,
    pointers: &mut [*const c_char],
    line: &mut [u8],
) {
    let settings = &context().settings;
    let (library, preloads) = (settings.library.to_bytes(), preloads.unwrap_or_default());
    let has_ours = (preloads.split(|byte| b": ".contains(byte))).any(|name| name == library);
    let parts: [&[u8]; 4] = match (has_ours, preloads) {
        (true, _) => [PRELOAD, preloads, b"", b""],
        (false, []) => [PRELOAD, library, b"", b""],
        (false, _) => [PRELOAD, preloads, b":", library],
    };
    line.iter_mut()
        .zip(parts.into_iter().flatten())
        .for_each(|(to, byte)| *to = *byte);

    fn name(entry: &CStr) -> Option<&[u8]> {
        entry.to_bytes().split(|&byte| byte == b'=').next()
    }
    let lacking = (settings.variables.iter())
        .filter(|ours| given.clone().all(|entry| name(entry) != name(ours)));
    let kept = given
        .clone()
        .filter(|entry| !entry.to_bytes().starts_with(PRELOAD));
    let all = (kept
        .map(CStr::as_ptr)
        .chain(lacking.map(|entry| entry.as_ptr())))
    .chain([line.as_ptr().cast()]);
    pointers
        .iter_mut()
        .zip(all)
        .for_each(|(to, entry)| *to = entry);
}
