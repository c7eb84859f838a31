//! Removes secrets from the vector registers, and from the kernel's copy of them.
//!
//! The kernel saves a thread's registers in RAM whenever it needs them for something else, which may
//! be in the middle of the cipher. Zeroing them afterwards does not remove that copy: at the next
//! save, a CPU may skip registers that are zero. So the thread must sleep once with ones in them.
//!
//! That takes longer than a fault. So it is put off until somebody asks: a lock, a wipe or a keeper's
//! tick. A thread that has gone on to other things is asked by a signal. The signal's own copy of the
//! registers lands on the stack, so none is sent while they hold a secret.
//!
//! No signal reaches a thread that waits for a disk. So it makes such calls with ones in the registers,
//! and if it hangs, that is the sleep.
//!
//! ```text
//!   Clean --enters--> Busy --leaves--> Stale --is asked--> Signalled --overwrites--> Clean
//!                      |  <--enters--
//!                      +--is asked--> BusyAndAsked --leaves, and overwrites--> Clean
//! ```

mod cpu;
pub(crate) mod disk;

use std::cell::{Cell, OnceCell};
use std::marker::PhantomData;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::wait_until;
use cpu::sleep_with_ones;
pub(super) use cpu::zero;

const CLEAN: u8 = 0;
const BUSY: u8 = 1;
const STALE: u8 = 2;
const BUSY_AND_ASKED: u8 = 3;
const SIGNALLED: u8 = 4;

/// A call that has kept a signal waiting for so long has slept.
const HUNG: Duration = Duration::from_millis(500);

static HAS_SIGNAL: AtomicBool = AtomicBool::new(false);
/// Whether a wait for all threads has been in vain, and one may still not have answered.
static HAS_MISSED: AtomicBool = AtomicBool::new(false);
static THREADS: Mutex<Vec<Listed>> = Mutex::new(Vec::new());

thread_local! {
    static STATE: AtomicU8 = const { AtomicU8::new(CLEAN) };
    /// Whether it is in a system call with ones in its registers.
    static HAS_ONES: AtomicBool = const { AtomicBool::new(false) };
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Untouched in a process that has no signal, so that threads which libc does not know of work.
    static LISTING: OnceCell<Option<Listing>> = const { OnceCell::new() };
}

/// Says that this thread's vector registers may hold secrets. Dropping it zeroes them.
pub(crate) struct InUse {
    overwrites_at_once: bool,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl InUse {
    /// For work that is too quick and too frequent to sleep after.
    pub(crate) fn briefly() -> Self {
        Self::new(false)
    }

    /// For work after which the saved copy is overwritten at once.
    pub(crate) fn at_length() -> Self {
        Self::new(true)
    }

    fn new(mut overwrites_at_once: bool) -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            if HAS_SIGNAL.load(SeqCst) {
                let is_listed = LISTING.try_with(|it| it.get_or_init(Listing::new).is_some());
                overwrites_at_once |= is_listed != Ok(true);
            }
            let enter = |state| (state != SIGNALLED).then_some(BUSY);
            while STATE.with(|it| it.fetch_update(SeqCst, SeqCst, enter).is_err()) {
                unblock_signal();
                std::thread::yield_now();
            }
        }
        Self {
            overwrites_at_once,
            _stays_on_its_thread: PhantomData,
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        zero();
        if DEPTH.replace(DEPTH.get() - 1) == 1 && (self.overwrites_at_once || !change(BUSY, STALE))
        {
            overwrite();
        }
    }
}

fn change(from: u8, to: u8) -> bool {
    STATE.with(|state| state.compare_exchange(from, to, SeqCst, SeqCst).is_ok())
}

/// Zeroes the calling thread's registers and overwrites their saved copy, whatever it has done.
pub(crate) fn forget() {
    drop(InUse::at_length());
}

/// Overwrites the calling thread's saved registers, if they may hold a secret.
pub(crate) fn overwrite_own() {
    if DEPTH.get() > 0 {
        // It may be about to end the process.
        sleep_with_ones();
    } else if change(STALE, BUSY) {
        overwrite();
    }
}

/// The same for every thread that can be reached. Returns whether all had done so within `patience`.
/// One that has not does it as soon as it can.
pub(crate) fn overwrite_all(patience: Duration) -> bool {
    overwrite_own();
    let own = STATE.with(std::ptr::from_ref);
    let is_another = |thread: &&Listed| thread.state != own;
    let are_asked = (THREADS.lock().iter().filter(is_another)).fold(true, |all, it| it.ask() & all);
    let start = Instant::now();
    let all_have = || {
        let calls_are_hung = start.elapsed() >= HUNG;
        (THREADS.lock().iter().filter(is_another)).all(|it| it.has_overwritten(calls_are_hung))
    };
    let is_whole = wait_until(patience, all_have);
    HAS_MISSED.fetch_or(!is_whole && patience >= HUNG, SeqCst);
    is_whole && are_asked
}

/// Whether a thread that [`overwrite_all`] has waited for in vain is still to answer.
pub(crate) fn has_missed_a_thread() -> bool {
    let threads = THREADS.lock();
    if threads.iter().all(|thread| thread.has_overwritten(true)) {
        HAS_MISSED.store(false, SeqCst);
    }
    HAS_MISSED.load(SeqCst)
}

/// Lets a lock, a wipe and the passing of time reach the registers that the kernel has saved for any
/// thread of this process. Without it they reach only the thread that locks or wipes.
///
/// It takes the signal `SIGRTMIN + 1`. A thread that has used an encrypted memory may get it at any
/// time, and must then bear `EINTR` from calls such as `poll`.
pub fn reach_every_thread() {
    extern "C" fn handler(_: libc::c_int) {
        if STATE.with(|state| state.load(SeqCst)) == SIGNALLED {
            overwrite();
        }
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler makes only system calls. It cannot
    // fail, for the signal exists.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        action.sa_sigaction = handler as *const () as usize;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal(), &action, null_mut());
    }
    HAS_SIGNAL.store(true, SeqCst);
}

fn signal() -> libc::c_int {
    libc::SIGRTMIN() + 1
}

fn unblock_signal() {
    // SAFETY: all zeros is the empty set.
    unsafe {
        let mut set = zeroed();
        libc::sigaddset(&mut set, signal());
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, null_mut());
    }
}

/// A thread that others can ask.
struct Listed {
    state: *const AtomicU8,
    has_ones: *const AtomicBool,
    /// It sends the signal. Landlock may forbid `tgkill`, even within a process.
    timer: libc::c_int,
}

// SAFETY: both point to atomics, whose thread leaves the list before it ends.
unsafe impl Send for Listed {}

impl Listed {
    fn state(&self) -> &AtomicU8 {
        // SAFETY: see `Send`.
        unsafe { &*self.state }
    }

    fn has_overwritten(&self, calls_are_hung: bool) -> bool {
        match self.state().load(SeqCst) {
            BUSY_AND_ASKED => false,
            // SAFETY: see `Send`.
            SIGNALLED => calls_are_hung && unsafe { &*self.has_ones }.load(SeqCst),
            _ => true,
        }
    }

    /// Returns false if the signal could not be sent.
    fn ask(&self) -> bool {
        let asked = |state| match state {
            BUSY => Some(BUSY_AND_ASKED),
            STALE => Some(SIGNALLED),
            _ => None,
        };
        if self.state().fetch_update(SeqCst, SeqCst, asked) != Ok(STALE) {
            return true;
        }
        let (once_in_a_nanosecond, old) = ([0i64, 0, 0, 1], null_mut::<libc::itimerspec>());
        let when = once_in_a_nanosecond.as_ptr();
        // SAFETY: that is the layout of an `itimerspec`.
        let is_sent =
            unsafe { libc::syscall(libc::SYS_timer_settime, self.timer, 0, when, old) } == 0;
        if !is_sent {
            let _ = (self.state()).compare_exchange(SIGNALLED, STALE, SeqCst, SeqCst);
        }
        is_sent
    }
}

/// The calling thread's place in the list.
struct Listing {
    timer: libc::c_int,
}

impl Listing {
    fn new() -> Option<Self> {
        let mut timer: libc::c_int = 0;
        // SAFETY: all zeros is a valid `sigevent`, and the kernel's name for a timer is an `int`.
        let result = unsafe {
            let mut event: libc::sigevent = zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, signal());
            event.sigev_notify_thread_id = libc::gettid();
            let clock = libc::CLOCK_MONOTONIC;
            libc::syscall(libc::SYS_timer_create, clock, &event, &mut timer)
        };
        (result == 0).then(|| {
            unblock_signal();
            THREADS.lock().push(Listed {
                state: STATE.with(std::ptr::from_ref),
                has_ones: HAS_ONES.with(std::ptr::from_ref),
                timer,
            });
            Self { timer }
        })
    }
}

impl Drop for Listing {
    /// The kernel frees a thread's saved registers unwiped.
    fn drop(&mut self) {
        if STATE.with(|state| state.swap(BUSY, SeqCst)) != CLEAN {
            overwrite();
        }
        THREADS.lock().retain(|thread| thread.timer != self.timer);
        // SAFETY: the timer is this value's own.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.timer) };
    }
}

fn overwrite() {
    sleep_with_ones();
    STATE.with(|state| state.store(CLEAN, SeqCst));
}
