//! A process that shares this address space, and so can still wipe it after a SIGKILL.
//!
//! It is for a memory that does without the key module. It dies with this process if their cgroup is
//! killed, or by the OOM killer. It sends no signal when it ends, so the program's `wait` does not see it.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::{from_ref, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use libc::sock_filter;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, getppid, pidfd_open};

use super::mapping::Mapping;
use super::{check, wait_until};

const STACK_PAGES: usize = 64;
const LONGEST_START: Duration = Duration::from_secs(10);
/// How soon it notices a dismissal that no signal could bring.
const GLANCE: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// What the two processes share.
struct Orders<'work> {
    process: Pid,
    wipe: &'work (dyn Fn() + Sync),
    /// Whether it has been able to start.
    is_on_watch: OnceLock<bool>,
    is_dismissed: AtomicBool,
}

/// Runs `meanwhile`, and tells it whether there is a wiper. If this process ends before that returns,
/// the wiper runs `wipe`, which must wait for no lock and allocate nothing. It may call `mincore`,
/// and sleep.
pub(crate) fn with_wiper<T>(wipe: &(dyn Fn() + Sync), meanwhile: impl FnOnce(bool) -> T) -> T {
    let orders = Orders {
        process: getpid(),
        wipe,
        is_on_watch: OnceLock::new(),
        is_dismissed: AtomicBool::new(false),
    };
    let Ok(_wiper) = Wiper::start(&orders) else {
        return meanwhile(false);
    };
    wait_until(LONGEST_START, || orders.is_on_watch.get().is_some());
    meanwhile(orders.is_on_watch.get() == Some(&true))
}

/// Dropping it ends the process.
struct Wiper<'orders> {
    id: c_int,
    orders: &'orders Orders<'orders>,
    _stack: Mapping,
}

impl<'orders> Wiper<'orders> {
    fn start(orders: &'orders Orders<'orders>) -> io::Result<Self> {
        let stack = Mapping::anonymous(STACK_PAGES)?;
        let top = stack.as_ptr().wrapping_add(stack.len()).cast();
        // A copy of the descriptors would keep files locked until it has closed them.
        let flags = libc::CLONE_VM | libc::CLONE_FILES;
        // SAFETY: the stack and the orders outlive the process, for the drop waits for it. Of this
        // thread's storage it uses only `errno`. It starts with every signal blocked.
        let id = unsafe {
            let [mut all, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
            let id = libc::clone(main, top, flags, from_ref(orders).cast_mut().cast());
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
            id
        };
        check(id).map(|_| Self {
            id,
            orders,
            _stack: stack,
        })
    }
}

impl Drop for Wiper<'_> {
    fn drop(&mut self) {
        self.orders.is_dismissed.store(true, SeqCst);
        // SAFETY: it is a child that has not been waited for. The call fails if this process has
        // changed its user.
        unsafe { libc::kill(self.id, libc::SIGKILL) };
        // SAFETY: no status is asked for.
        let wait = || check(unsafe { libc::waitpid(self.id, null_mut(), libc::__WALL) });
        while wait().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
    }
}

extern "C" fn main(orders: *mut c_void) -> c_int {
    // SAFETY: `Wiper::start` has passed them, and they outlive this process.
    let orders = unsafe { &*orders.cast::<Orders<'_>>() };
    // SAFETY: it closes descriptors only in a table of its own, and the strings are valid. In a session
    // of its own, it survives a signal to the group.
    let has_own_table = unsafe {
        libc::prctl(libc::PR_SET_NAME, c"cryptvmm-wiper".as_ptr());
        libc::chdir(c"/".as_ptr());
        libc::setsid();
        libc::syscall(
            libc::SYS_close_range,
            0,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        ) == 0
    };
    let process = has_own_table.then(|| pidfd_open(orders.process, PidfdFlags::empty()));
    let process = process.and_then(Result::ok);
    let process = process.filter(|_| getppid() == Some(orders.process));
    confine();
    let _ = orders.is_on_watch.set(process.is_some());
    let Some(process) = process else { return 1 };
    // It is readable once every thread has ended.
    let mut end = [PollFd::new(&process, PollFlags::IN)];
    while !orders.is_dismissed.load(SeqCst) {
        if poll(&mut end, Some(&GLANCE)) == Ok(1) {
            (orders.wipe)();
            break;
        }
    }
    0
}

/// It keeps its privileges when the program drops its own, and the program can write to its memory.
fn confine() {
    const ALLOWED: [libc::c_long; 8] = [
        libc::SYS_clock_nanosleep,
        libc::SYS_close,
        libc::SYS_exit,
        libc::SYS_mincore,
        libc::SYS_nanosleep,
        libc::SYS_poll,
        libc::SYS_ppoll,
        libc::SYS_restart_syscall,
    ];
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    /// Offsets in `struct seccomp_data`.
    const NUMBER: u32 = 0;
    const MACHINE: u32 = 4;
    const X86_64: u32 = 0xC000_003E;

    let step = |code, k, jt, jf| sock_filter { code, jt, jf, k };
    let refuse = libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();
    let mut steps = arrayvec::ArrayVec::<_, { 5 + 2 * ALLOWED.len() }>::new();
    steps.extend([
        step(LOAD, MACHINE, 0, 0),
        step(IF_EQUAL, X86_64, 1, 0),
        step(RETURN, refuse, 0, 0),
        step(LOAD, NUMBER, 0, 0),
    ]);
    for call in ALLOWED.into_iter().flat_map(u32::try_from) {
        let allow = step(RETURN, libc::SECCOMP_RET_ALLOW, 0, 0);
        steps.extend([step(IF_EQUAL, call, 0, 1), allow]);
    }
    steps.push(step(RETURN, refuse, 0, 0));
    let program = libc::sock_fprog {
        len: steps.len().try_into().unwrap_or(0),
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the filter outlives the call. A kernel that has no seccomp confines no thread either.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program);
    }
}
