//! Gets an error to the user, although the program may have closed its stderr, changed its root
//! and its user, or confined itself. So every way is opened beforehand.
//!
//! An error goes to the program's stderr and to the server. If that stderr is no longer the user's,
//! it also goes to the user's and to syslog. A pager that lacks the user's stderr leaves the error
//! in a page that it shares with the processes of its `fork`s, for one that has it.

use std::ffi::c_int;
use std::fmt::Display;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use process::launch::link::{MAX_BYTES, Message};
use process::launch::{FileId, Settings};
use rustix::fs::{self, Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use super::state::SHARED;
use crate::message::{self, COMPLAINT, Line};
use crate::sys;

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
static RELAY: OnceLock<&Relay> = OnceLock::new();

#[derive(Default)]
struct Relay {
    is_full: AtomicBool,
    is_logged: AtomicBool,
    /// Nobody waits for it, since its holder may have been killed.
    line: Mutex<Line>,
}

/// In a new process: the parent's descriptors are not here.
pub fn reset() {
    STDERR.store(2, SeqCst);
    for descriptor in [&PROCESS, &USERS_STDERR, &SYSLOG, &LINK] {
        descriptor.store(NONE, SeqCst);
    }
}

/// On the pager's thread, before it opens anything: with its copy of the program's `stderr`.
pub fn note_stderr(stderr: Option<&OwnedFd>) {
    STDERR.store(stderr.map_or(NONE, OwnedFd::as_raw_fd), SeqCst);
}

/// Opens the ways, as far as the program's limits allow.
pub fn open(settings: &Settings, stderr: Option<OwnedFd>) {
    if RELAY.get().is_none()
        && let Some(relay) = sys::share(Relay::default())
    {
        RELAY.get_or_init(|| relay);
    }
    let process = pidfd_open(getpid(), PidfdFlags::empty());
    PROCESS.store(process.map_or(NONE, OwnedFd::into_raw_fd), SeqCst);
    SYSLOG.store(syslog(), SeqCst);

    STDERR.store(NONE, SeqCst);
    let has_a_path = !settings.stderr_path.is_empty();
    let may_hold = has_a_path || settings.stderr_holder as usize == sys::process_id();
    let is_the_users = |file: &OwnedFd| FileId::of(file) == Some(settings.stderr);
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NOCTTY | OFlags::NONBLOCK;
    let again = || fs::open(&settings.stderr_path, flags, Mode::empty()).ok();
    let held = stderr.filter(|file| may_hold && is_the_users(file));
    let users = held.or_else(|| again().filter(is_the_users));
    USERS_STDERR.store(users.map_or(NONE, OwnedFd::into_raw_fd), SeqCst);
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
    let text = line.as_str().trim_start_matches(COMPLAINT).trim_end();
    Line::of(format_args!("<{PRIORITY}>cryptvmm: {text}")).write_to(SYSLOG.load(SeqCst))
}

/// Passes on a `line` that has been written to the program's stderr.
pub fn tell(line: &Line, user_has_seen_it: bool) {
    if let Some(bytes) = Message::Complaint(line.as_str()).encode(&mut [0; MAX_BYTES]) {
        message::write(LINK.load(SeqCst), bytes);
    }
    if !user_has_seen_it {
        show(line);
    }
}

/// Gets a `line` to the user's stderr and to syslog.
fn show(line: &Line) {
    let is_logged = log(line);
    if !line.write_to(USERS_STDERR.load(SeqCst))
        && let Some(relay) = RELAY.get()
        && let Ok(mut left) = relay.line.try_lock()
        && !relay.is_full.load(SeqCst)
    {
        *left = *line;
        relay.is_logged.store(is_logged, SeqCst);
        relay.is_full.store(true, SeqCst);
    }
}

/// Delivers what another process has left, as far as this one can.
pub fn pass_on() {
    if let Some(relay) = RELAY.get().filter(|relay| relay.is_full.load(SeqCst))
        && let Ok(line) = relay.line.try_lock()
        && relay.is_full.load(SeqCst)
    {
        let is_logged = relay.is_logged.load(SeqCst) || log(&line);
        relay.is_logged.store(is_logged, SeqCst);
        let is_shown = line.write_to(USERS_STDERR.load(SeqCst));
        relay.is_full.store(!is_shown, SeqCst);
    }
}

/// Writes to the program's stderr. Returns whether that is the user's.
fn write_to_the_programs(line: &Line) -> bool {
    let theirs = SHARED.get().map(|shared| shared.start.settings.stderr);
    let (process, theirs) = (PROCESS.load(SeqCst), theirs.unwrap_or_default());
    if process < 0 {
        return line.show(STDERR.load(SeqCst), theirs);
    }
    let flags = PidfdGetfdFlags::empty();
    let stderr = sys::look_at(process, |process| pidfd_getfd(process, 2, flags).ok());
    stderr.is_some_and(|stderr| line.show(stderr.as_raw_fd(), theirs))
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
