//! Keeps wipers out of the program's way when it waits for children.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use libc::{__WALL, __WCLONE, __WNOTHREAD};

use super::context::context;
use crate::message::Line;
use crate::procfs::{is_a_wiper, read_each_byte};
use crate::sys::{self, Call, int, word};

/// How many of the latest children may be adopted wipers.
const LATEST: usize = 64;

/// `wait4` or `waitid`, as libc's function.
pub fn and_reap(call: Call) -> isize {
    let least = isize::from(call.number() == libc::SYS_wait4);
    let result = avoiding_wipers(call);
    if result >= least {
        reap_adopted_wipers();
    }
    result
}

/// Either of them, as a system call.
pub fn avoiding_wipers(call: Call) -> isize {
    let which = (call.number(), int(call.arguments()[0]));
    let is_for_any_child = matches!(which, (libc::SYS_wait4, -1) | (libc::SYS_waitid, 0));
    call.wait(|given| options(is_for_any_child, given))
}

/// The wiper is a child of the pager's thread, which only `__WALL` and `__WCLONE` see. A wait that
/// has nothing else to wait for is therefore kept to the calling thread's own children.
fn options(is_for_any_child: bool, options: c_int) -> c_int {
    if !is_for_any_child || options & (__WALL | __WCLONE) == 0 {
        return options;
    }
    let look = word(libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
    let has_ordinary_ones = sys::call(libc::SYS_waitid, [0, 0, 0, look]) == 0;
    match has_ordinary_ones && options & __WALL != 0 {
        true => options,
        false => options | __WNOTHREAD,
    }
}

/// The wiper of a descendant that was killed becomes the child of a subreaper, or of the first
/// process. If that is us, it may wait only for children that it knows.
fn reap_adopted_wipers() {
    if context().mailbox.wipers_vanish.load(SeqCst) {
        return;
    }
    let (id, subreaper) = (sys::process_id(), rustix::process::child_subreaper());
    if !matches!(subreaper, Ok(Some(_))) && id != 1 {
        return;
    }
    let (mut latest, mut count) = ([0; LATEST], 0);
    let children = Line::of(format_args!("/proc/self/task/{id}/children"));
    read_each_byte(&children, |byte| {
        if byte.is_ascii_digit() {
            latest[count % LATEST] = latest[count % LATEST] * 10 + usize::from(byte - b'0');
        } else {
            count += 1;
            latest[count % LATEST] = 0;
        }
    });
    for child in latest.into_iter().filter(|&id| id != 0 && is_a_wiper(id)) {
        // Its program has ended, so it is about to.
        sys::call(libc::SYS_wait4, [child, 0, word(__WALL)]);
    }
}
