//! Gets an error to the user, although the program may have closed its stderr, changed its root
//! and its user, or confined itself. So every way is opened beforehand.
//!
//! An error goes to the program's stderr and to the server. If that stderr is no longer the user's,
//! it also goes to the user's and to syslog. A pager that lacks the user's stderr leaves the error
//! in a page that it shares with the processes of its `fork`s, for one that has it.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::fmt::Display;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};

use process::launch::link::{MAX_BYTES, Message};
use process::launch::{FileId, Settings};
use rustix::fs::{self, Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::SHARED;
use crate::message::{COMPLAINT, Line};
use crate::sys::{self, PAGE_SIZE, word};

const NONE: c_int = -1;
/// `daemon.err`
const PRIORITY: u32 = 27;

/// The program's stderr, until the pager has set itself up.
static STDERR: AtomicI32 = AtomicI32::new(2);
/// A pidfd, through which that is borrowed later. To hold it would keep a reader waiting.
static PROCESS: AtomicI32 = AtomicI32::new(NONE);
static USERS_STDERR: AtomicI32 = AtomicI32::new(NONE);
static SYSLOG: AtomicI32 = AtomicI32::new(NONE);
pub static LINK: AtomicI32 = AtomicI32::new(NONE);
static RELAY: AtomicPtr<Relay> = AtomicPtr::new(null_mut());

const EMPTY: u32 = 0;
const IN_USE: u32 = 1;
const FULL: u32 = 2;

/// Zeros are an empty one.
struct Relay {
    state: AtomicU32,
    is_logged: AtomicBool,
    line: UnsafeCell<Line>,
}

/// In a new process: the parent's descriptors are not here.
pub fn reset() {
    STDERR.store(2, SeqCst);
    for descriptor in [&PROCESS, &USERS_STDERR, &SYSLOG, &LINK] {
        descriptor.store(NONE, SeqCst);
    }
}

/// On the pager's thread, before it opens anything: closes its copies of the program's descriptors,
/// but for stderr and one that is `spared`.
pub fn close_inherited(spared: Option<c_int>) {
    // SAFETY: nothing in this namespace owns any of them, in this table.
    unsafe {
        if sys::call(libc::SYS_fcntl, [2, word(libc::F_GETFD)]) < 0 {
            STDERR.store(NONE, SeqCst);
        }
        sys::call(libc::SYS_close_range, [0, 1]);
        let spared = spared.map_or(2, word);
        // It fails if there is none in between.
        sys::call(libc::SYS_close_range, [3, spared - 1]);
        if sys::call(libc::SYS_close_range, [spared + 1, u32::MAX as usize]) != 0 {
            die("a seccomp filter forbids close_range, which a new pager needs");
        }
    }
}

/// Opens the ways, as far as the program's limits allow.
pub fn open(settings: &Settings) {
    if RELAY.load(SeqCst).is_null() {
        // It can be read all the same. This access tells it from the program's shared memory.
        let (access, flags) = (libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address.
        let page = unsafe { libc::mmap(null_mut(), PAGE_SIZE, access, flags, -1, 0) };
        if page != libc::MAP_FAILED {
            RELAY.store(page.cast(), SeqCst);
        }
    }
    // SAFETY: the call takes only numbers.
    let process = unsafe { sys::call(libc::SYS_pidfd_open, [sys::process_id()]) };
    PROCESS.store(sys::int(process), SeqCst);
    SYSLOG.store(syslog(), SeqCst);

    let stderr = STDERR.swap(NONE, SeqCst);
    // SAFETY: it is open, in this thread's own table.
    let file = (stderr >= 0).then(|| unsafe { BorrowedFd::borrow_raw(stderr) });
    let has_a_path = !settings.stderr_path.as_os_str().is_empty();
    let may_hold = has_a_path || settings.stderr_holder as usize == sys::process_id();
    if may_hold && file.and_then(FileId::of) == Some(settings.stderr) {
        return USERS_STDERR.store(stderr, SeqCst);
    }
    // SAFETY: nothing owns it.
    unsafe { sys::call(libc::SYS_close, [word(stderr)]) };
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NOCTTY | OFlags::NONBLOCK;
    let again = fs::open(&settings.stderr_path, flags, Mode::empty()).ok();
    let again = again.filter(|file| FileId::of(file) == Some(settings.stderr));
    USERS_STDERR.store(again.map_or(NONE, OwnedFd::into_raw_fd), SeqCst);
}

fn syslog() -> c_int {
    let connect = || {
        let flags = SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(c"/dev/log")?).map(|()| socket)
    };
    connect().map_or(NONE, OwnedFd::into_raw_fd)
}

fn log(line: &Line) -> bool {
    let text = str::from_utf8(line.as_bytes()).unwrap_or_default();
    let text = text.trim_start_matches(COMPLAINT).trim_end();
    Line::of(format_args!("<{PRIORITY}>cryptvmm: {text}")).write_to(SYSLOG.load(SeqCst))
}

fn relay() -> Option<&'static Relay> {
    // SAFETY: the page is never unmapped, and started as zeros.
    unsafe { RELAY.load(SeqCst).as_ref() }
}

fn takes(relay: &Relay, state: u32) -> bool {
    let taken = relay.state.compare_exchange(state, IN_USE, SeqCst, SeqCst);
    taken.is_ok()
}

/// Passes on a `line` that has been written to the program's stderr.
pub fn tell(line: &Line, user_has_seen_it: bool) {
    let complaint = Message::Complaint(str::from_utf8(line.as_bytes()).unwrap_or_default());
    if let Some(bytes) = complaint.encode(&mut [0; MAX_BYTES]) {
        let arguments = [word(LINK.load(SeqCst)), sys::address(bytes), bytes.len()];
        // SAFETY: the buffer has that many bytes.
        unsafe { sys::call(libc::SYS_write, arguments) };
    }
    if !user_has_seen_it {
        show(line);
    }
}

/// Gets a `line` to the user's stderr and to syslog.
fn show(line: &Line) {
    let is_logged = log(line);
    if !line.write_to(USERS_STDERR.load(SeqCst))
        && let Some(relay) = relay().filter(|relay| takes(relay, EMPTY))
    {
        // SAFETY: the state gives this thread the line.
        unsafe { relay.line.get().write(*line) };
        relay.is_logged.store(is_logged, SeqCst);
        relay.state.store(FULL, SeqCst);
    }
}

/// Delivers what another process has left, as far as this one can.
pub fn pass_on() {
    let Some(relay) = relay().filter(|relay| takes(relay, FULL)) else {
        return;
    };
    // SAFETY: the state gives this thread the line.
    let line = unsafe { relay.line.get().read() };
    let is_logged = relay.is_logged.load(SeqCst) || log(&line);
    relay.is_logged.store(is_logged, SeqCst);
    let is_shown = line.write_to(USERS_STDERR.load(SeqCst));
    relay
        .state
        .store(if is_shown { EMPTY } else { FULL }, SeqCst);
}

/// Writes to the program's stderr. Returns whether that is the user's.
fn write_to_the_programs(line: &Line) -> bool {
    let theirs = SHARED.get().map(|shared| shared.start.settings.stderr);
    let (process, theirs) = (PROCESS.load(SeqCst), theirs.unwrap_or_default());
    if process < 0 {
        return line.show(STDERR.load(SeqCst), theirs);
    }
    // SAFETY: the call takes only numbers.
    let stderr = sys::int(unsafe { sys::call(libc::SYS_pidfd_getfd, [word(process), 2]) });
    let is_shown = line.show(stderr, theirs);
    // SAFETY: nothing else owns it, and the call fails if it is no descriptor.
    unsafe { sys::call(libc::SYS_close, [word(stderr)]) };
    is_shown
}

/// As an error goes, but not to the server.
pub fn warn(cause: impl Display) {
    let line = Line::warning(cause);
    if !write_to_the_programs(&line) {
        show(&line);
    }
}

/// Ends the process. The wiper does the rest.
pub fn die(cause: impl Display) -> ! {
    let line = Line::error(cause);
    let is_shown = write_to_the_programs(&line);
    if SYSLOG.load(SeqCst) < 0 {
        SYSLOG.store(syslog(), SeqCst);
    }
    tell(&line, is_shown);
    sys::exit(1)
}
