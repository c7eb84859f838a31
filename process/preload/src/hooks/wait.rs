//! Keeps wipers out of the program's way when it waits for children.
//!
//! These hide libc's functions by name, and call them, since a thread can be cancelled in them.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use libc::{__WALL, __WCLONE, __WNOTHREAD, pid_t};
use process::launch::WIPER_NAME;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::read;

use super::CONTEXT;
use crate::message::Line;
use crate::sys::{self, address, word};

/// How many of the latest children may be adopted wipers.
const LATEST: usize = 64;

static NEXT: OnceLock<[usize; 2]> = OnceLock::new();

/// The definitions that ours hide. A signal's handler cannot look them up, so it is done early.
fn next() -> [usize; 2] {
    // SAFETY: the names are valid.
    let find =
        |name: &CStr| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.expose_provenance();
    *NEXT.get_or_init(|| [c"wait4", c"waitid"].map(find))
}

pub fn prepare() {
    next();
}

/// The wiper is a child of the pager's thread, which only `__WALL` and `__WCLONE` see. A wait that
/// has nothing else to wait for is therefore kept to the calling thread's own children.
pub fn options(is_for_any_child: bool, options: c_int) -> c_int {
    if !is_for_any_child || options & (__WALL | __WCLONE) == 0 || CONTEXT.get().is_none() {
        return options;
    }
    let look = word(libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
    // SAFETY: it reaps nothing, and writes nothing.
    let has_ordinary_ones = unsafe { sys::call(libc::SYS_waitid, [0, 0, 0, look]) } == 0;
    match has_ordinary_ones && options & __WALL != 0 {
        true => options,
        false => options | __WNOTHREAD,
    }
}

/// The wiper of a descendant that was killed becomes the child of a subreaper, or of the first
/// process. If that is us, it may wait only for children that it knows.
fn reap_adopted_wipers() {
    if CONTEXT
        .get()
        .is_none_or(|context| context.mailbox.wipers_vanish.load(SeqCst))
    {
        return;
    }
    let (id, mut is_subreaper) = (sys::process_id(), 0 as c_int);
    let ask = [
        word(libc::PR_GET_CHILD_SUBREAPER),
        address(&raw mut is_subreaper),
    ];
    // SAFETY: the call writes an `int`.
    unsafe { sys::call(libc::SYS_prctl, ask) };
    if is_subreaper == 0 && id != 1 {
        return;
    }
    let (mut latest, mut count) = ([0; LATEST], 0);
    read_each_byte(
        &Line::of(format_args!("/proc/self/task/{id}/children")),
        |byte| {
            if byte.is_ascii_digit() {
                latest[count % LATEST] = latest[count % LATEST] * 10 + usize::from(byte - b'0');
            } else {
                count += 1;
                latest[count % LATEST] = 0;
            }
        },
    );
    for child in latest
        .into_iter()
        .filter(|&child| child != 0 && is_a_wiper(child))
    {
        // SAFETY: no status is asked for. Its program has ended, so it is about to.
        unsafe { sys::call(libc::SYS_wait4, [child, 0, word(__WALL)]) };
    }
}

pub(super) fn is_a_wiper(process: usize) -> bool {
    let (mut expected, mut is_same) = (WIPER_NAME.to_bytes().iter().chain(b"\n"), true);
    let path = Line::of(format_args!("/proc/{process}/comm"));
    read_each_byte(&path, |byte| is_same &= expected.next() == Some(&byte));
    is_same && expected.next().is_none()
}

pub(super) fn read_each_byte(path: &Line, mut visit: impl FnMut(u8)) {
    let Ok(file) = open(path.as_c_str(), OFlags::CLOEXEC, Mode::empty()) else {
        return;
    };
    let mut piece = [0; 512];
    while let Ok(len @ 1..) = read(&file, &mut piece) {
        piece[..len].iter().copied().for_each(&mut visit);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn wait4(
    child: pid_t,
    status: usize,
    flags: c_int,
    usage: usize,
) -> pid_t {
    type Wait = unsafe extern "C-unwind" fn(pid_t, usize, c_int, usize) -> pid_t;
    let flags = options(child == -1, flags);
    // SAFETY: that is its type, and the program vouches for the rest.
    let result =
        unsafe { std::mem::transmute::<usize, Wait>(next()[0])(child, status, flags, usage) };
    if result > 0 {
        reap_adopted_wipers();
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitid(kind: c_int, id: c_int, about: usize, flags: c_int) -> c_int {
    type Wait = unsafe extern "C-unwind" fn(c_int, c_int, usize, c_int) -> c_int;
    let flags = options(kind == 0, flags);
    // SAFETY: as above.
    let result = unsafe { std::mem::transmute::<usize, Wait>(next()[1])(kind, id, about, flags) };
    if result == 0 {
        reap_adopted_wipers();
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn wait3(status: usize, flags: c_int, usage: usize) -> pid_t {
    // SAFETY: the program vouches for its call.
    unsafe { wait4(-1, status, flags, usage) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitpid(child: pid_t, status: usize, flags: c_int) -> pid_t {
    // SAFETY: as above.
    unsafe { wait4(child, status, flags, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn wait(status: usize) -> pid_t {
    // SAFETY: as above.
    unsafe { wait4(-1, status, 0, 0) }
}
