//! What every hook needs.

use std::ffi::{CStr, CString, c_int};
use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use process::launch::Settings;

use crate::mailbox::{Mailbox, Request};
use crate::message::Line;
use crate::sys::{self, Aside, Glibc};

pub struct Context {
    pub mailbox: &'static Mailbox,
    pub glibc: Glibc,
    pub settings: Settings,
    /// The path of this library.
    pub library: &'static CStr,
    /// Those of ours that this process was started with, as `NAME=value`.
    pub variables: Vec<CString>,
    /// The addresses of both copies of this library, and of the second's libc.
    pub own_code: Vec<Range<usize>>,
}

pub static CONTEXT: OnceLock<Context> = OnceLock::new();

pub fn context() -> &'static Context {
    CONTEXT.get().expect("it is set before any hook")
}

pub fn ask(request: Request) -> Option<isize> {
    context().mailbox.ask(request)
}

/// Tells the user of an error, also if the program has closed its stderr.
pub fn complain(cause: impl Display) {
    let line = Line::error(cause);
    let user_has_seen_it = line.show(2, context().settings.stderr);
    context().mailbox.report(&line, user_has_seen_it);
}

/// Ends the process, after the wipe if it has a pager of its own.
pub fn exit(status: c_int) -> ! {
    if context().mailbox.owner.load(SeqCst) == sys::process_id() {
        ask(Request::Exit(status));
    }
    sys::exit(status)
}

/// The pager lacks the program's descriptors and rights. So what is to replace paged memory is
/// mapped `aside`, for the pager to move to its place.
pub fn put_in_place(aside: Aside) -> isize {
    aside.hand_over(|arguments| ask(Request::Mremap(arguments)))
}
